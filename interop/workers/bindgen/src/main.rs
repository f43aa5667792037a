//! `bindgen MODULE.wasm DIR` is `wasm-bindgen --target web --out-name worker`, without that program's test
//! runner and HTTP stack, which take most of the time to compile.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, module, out]: [String; 3] = std::env::args()
        .collect::<Vec<_>>()
        .try_into()
        .map_err(|_| "usage: bindgen MODULE.wasm DIR")?;
    Ok(wasm_bindgen_cli_support::Bindgen::new()
        .input_path(module)
        .out_name("worker")
        .web(true)?
        .generate(out)?)
}
