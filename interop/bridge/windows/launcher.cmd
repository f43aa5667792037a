@echo off
rem A stdio server behind a script, as with npx.cmd. It also starts a helper that stays when its input ends.
start /b mcp-session serve --listen 127.0.0.1:0 --health-path /helper %1 <NUL >NUL 2>NUL
mcp-session connect %1
