//! The state machine that gets a token.
//!
//! ```text
//! Need::Current ---------------------------> Refreshing --> done
//!                                              ^    |
//! Need::Refused -------------> Discovering ----+    | the issuer refuses
//!                                ^     |  |         v
//! Need::Login ----> Probing -----+     |  +----> Listening --> Registering --> Authorizing
//!                                      |                                            |
//!                                      +---- client credentials ----> Exchanging <--+
//!                                                                          |
//! Need::Logout ---> Revoking --> done                                      +--> done
//! ```

use std::collections::VecDeque;

use http::HeaderValue;
use http::header::ACCEPT;

use super::authorization::PendingLogin;
use super::grant::{Grant, Terms};
use super::plan::Plan;
use super::registration::{Client, DynamicRegistration};
use super::saved::FailedLogin;
use super::token_endpoint::{TokenEndpoint, TokenRequest};
use super::{Config, Goal, Input, Lookup, Need, Saved, Step, Token, UnexpectedInput};
use crate::discovery::{Discovered, Discovery, Progress};
use crate::{Challenge, Error, ErrorResponse, Fetch, Fetched, Network, Seed, Time, Url};

/// One run that meets a [`Need`]. The host takes each [`Step`] and answers it with an [`Input`], while it
/// holds the lock on the server's entry in the store.
#[derive(Debug)]
pub struct Flow {
    config: Config,
    goal: Goal,
    saved: Saved,
    seed: SecretSeed,
    now: Time,
    state: State,
    steps: VecDeque<Step>,
}

/// What the flow is waiting for.
#[derive(Debug)]
enum State {
    /// The server's challenge to a request with no token.
    Probing,
    Discovering(Box<Discovery>, Challenge),
    /// A refresh, with the login to fall back on if the server has refused a request.
    Refreshing(Box<Grant>, TokenRequest, Option<Box<Plan>>),
    /// A redirect URI.
    Listening(Box<Plan>),
    Registering(Box<Plan>, DynamicRegistration),
    /// The user.
    Authorizing(Box<PendingLogin>),
    /// The first tokens of a new grant.
    Exchanging(Box<Terms>, TokenRequest),
    Revoking,
    Done,
}

/// The next state, or the error that ends the flow.
type Next = Result<State, Error>;

impl Flow {
    /// Starts a flow from what is `saved`. The `seed` must be random, and new for each flow.
    pub fn start(config: Config, goal: Goal, saved: Saved, seed: Seed, now: Time) -> Self {
        let mut flow = Self {
            config,
            goal,
            saved,
            seed: SecretSeed(seed),
            now,
            state: State::Done,
            steps: VecDeque::new(),
        };
        let next = flow.begin();
        flow.enter(next);
        flow
    }

    /// The next thing for the host to do. It is `None` while the flow waits for an input, and after
    /// [`Step::Done`].
    pub fn poll_step(&mut self) -> Option<Step> {
        self.steps.pop_front()
    }

    /// Takes the outcome of the last step.
    pub fn handle(&mut self, input: Input, now: Time) -> Result<(), UnexpectedInput> {
        if !self.steps.is_empty() {
            return Err(UnexpectedInput);
        }
        self.now = now;
        let next = match (std::mem::replace(&mut self.state, State::Done), input) {
            (State::Probing, Input::Response(fetched)) => self.handle_probe(fetched),
            (State::Discovering(mut discovery, challenge), Input::Response(fetched)) => {
                let progress = discovery.handle_response(fetched);
                self.follow_discovery(discovery, progress, challenge)
            }
            (State::Refreshing(grant, request, plan), Input::Response(fetched)) => {
                self.handle_refresh(*grant, &request, plan, fetched)
            }
            (State::Listening(plan), Input::RedirectUri(uri)) => {
                uri.and_then(|uri| self.handle_redirect_uri(plan, uri))
            }
            (State::Registering(plan, registration), Input::Response(fetched)) => {
                self.handle_registration(&plan, &registration, fetched)
            }
            (State::Authorizing(login), Input::Callback(callback)) => self
                .handle_callback(&login, callback)
                .inspect_err(|error| self.record_failed_login(error)),
            (State::Exchanging(terms, request), Input::Response(fetched)) => self
                .handle_exchange(*terms, &request, fetched)
                .inspect_err(|error| self.record_failed_login(error)),
            // The tokens are forgotten already, whatever the issuer says.
            (State::Revoking, Input::Response(_)) => self.finish(None),
            (state, _) => {
                self.state = state;
                return Err(UnexpectedInput);
            }
        };
        self.enter(next);
        Ok(())
    }

    fn begin(&mut self) -> Next {
        match self.saved.look_up(&self.config, &self.goal.need, self.now) {
            Lookup::Token(token) => return self.finish(Some(token)),
            Lookup::Nothing => return self.finish(None),
            Lookup::NeedsFlow => {}
        }
        // A token must not travel in the clear, so none is got for such a server.
        self.goal.network.check_url(&self.goal.server)?;
        let grant = self.saved.grant_for(&self.config).cloned();
        match (self.goal.need.clone(), grant) {
            (Need::Current, Some(grant)) => self.refresh(grant, None),
            (Need::Current, None) => self.finish(None),
            // The server may have moved to another issuer, so even a refresh starts with discovery.
            (Need::Refused { challenge, .. }, _) => self.discover(challenge),
            (Need::Login, Some(grant)) if grant.granted_at() > self.goal.asked_at => {
                self.finish(Some(grant.token()))
            }
            (Need::Login, _) => self.probe(),
            (Need::Logout, _) => self.log_out(),
        }
    }

    /// Provokes a challenge, which may be the only pointer to the metadata and the scopes.
    fn probe(&mut self) -> Next {
        let ping = r#"{"jsonrpc":"2.0","id":0,"method":"ping"}"#.to_owned();
        let fetch = Fetch::post(
            &self.goal.server,
            self.goal.network,
            "application/json",
            ping,
        )?;
        let accept = HeaderValue::from_static("application/json, text/event-stream");
        self.fetch(fetch.with_header(ACCEPT, accept), State::Probing)
    }

    fn handle_probe(&mut self, fetched: Fetched) -> Next {
        self.discover(Challenge::of(fetched?.headers()))
    }

    fn discover(&mut self, challenge: Challenge) -> Next {
        let earlier = self.saved.grant.as_ref().map(|grant| &grant.terms().issuer);
        let preferred = self.config.issuer.as_ref().or(earlier).map(String::as_str);
        let (discovery, progress) =
            Discovery::start(&self.goal.server, self.goal.network, &challenge, preferred);
        self.follow_discovery(Box::new(discovery), progress, challenge)
    }

    fn follow_discovery(
        &mut self,
        discovery: Box<Discovery>,
        progress: Progress,
        challenge: Challenge,
    ) -> Next {
        match progress {
            Progress::Fetch(fetch) => self.fetch(fetch, State::Discovering(discovery, challenge)),
            Progress::Done(discovered) => self.decide(*discovered?, &challenge),
        }
    }

    /// Chooses between a refresh, a new grant and giving up.
    fn decide(&mut self, discovered: Discovered, challenge: &Challenge) -> Next {
        let earlier = self.saved.grant.as_ref().map(Grant::terms);
        let plan = Plan::new(
            &self.config,
            &self.goal.server,
            discovered,
            challenge,
            earlier,
        )?;
        let mut plan = Box::new(plan);
        let grant = self.saved.grant_for(&self.config);
        let grant = grant.filter(|grant| plan.continues(grant.terms())).cloned();
        let (
            Need::Refused {
                token, is_repeat, ..
            },
            Some(grant),
        ) = (&self.goal.need, grant)
        else {
            plan.distrust_registration();
            return self.authorize(plan);
        };
        // Whether the server has judged the saved token, and not one that was old or has been replaced.
        let is_judged = token.as_ref() == Some(grant.access_token()) && !grant.is_due(self.now);

        if challenge.is_insufficient_scope() {
            let was_asked_for = grant.terms().scopes.covers(plan.scopes());
            if was_asked_for && is_judged && !grant.was_refreshed() {
                return Err(Error::InsufficientScope(challenge.scopes.clone()));
            }
            // A refresh would give the old scopes again.
            if is_judged || !was_asked_for {
                return self.authorize(plan);
            }
        } else if *is_repeat && is_judged {
            // The token was got for this very request. Only a login can improve on a refresh.
            if !grant.was_refreshed() {
                return Err(token_refused(challenge, &grant));
            }
            return self.authorize(plan);
        }
        if grant.refresh_token().is_none() {
            plan.distrust_registration();
            return self.authorize(plan);
        }
        self.refresh(grant, Some(plan))
    }

    fn refresh(&mut self, grant: Grant, fallback: Option<Box<Plan>>) -> Next {
        let request = match grant.refresh_token() {
            Some(token) => TokenRequest::RefreshToken(token.clone()),
            // A grant with no refresh token is renewable only if it came from client credentials.
            None => TokenRequest::ClientCredentials,
        };
        let fetch = self.token_endpoint(grant.terms()).request(&request)?;
        self.fetch(fetch, State::Refreshing(Box::new(grant), request, fallback))
    }

    fn handle_refresh(
        &mut self,
        mut grant: Grant,
        request: &TokenRequest,
        fallback: Option<Box<Plan>>,
        fetched: Fetched,
    ) -> Next {
        let endpoint = self.token_endpoint(grant.terms());
        let outcome = fetched.and_then(|response| endpoint.read_response(request, &response));
        match outcome {
            Ok(issued) => {
                grant.apply_refresh(issued, self.now);
                let token = grant.token();
                self.save_grant(grant);
                self.finish(Some(token))
            }
            Err(Error::GrantRefused(refusal)) if grant.refresh_token().is_some() => {
                grant.drop_refresh_token();
                let token = grant.token_until_retry(self.now);
                self.save_grant(grant);
                let Some(mut plan) = fallback else {
                    return self.finish(token);
                };
                if refusal.code != "invalid_grant" {
                    plan.distrust_registration();
                }
                self.authorize(plan)
            }
            // The issuer is in trouble. That does no harm while the old token lasts.
            Err(error) => match grant.token_until_retry(self.now) {
                Some(token) if fallback.is_none() => self.finish(Some(token)),
                _ => Err(error),
            },
        }
    }

    /// Starts on a new grant.
    fn authorize(&mut self, plan: Box<Plan>) -> Next {
        if self.config.use_client_credentials {
            let (Some(_), Some(client)) = (&self.config.credentials, plan.client()) else {
                let fault =
                    "the client credentials grant needs a client ID, with a secret or a key";
                return Err(Error::Invalid(fault.to_owned()));
            };
            let terms = plan.terms(client.clone(), None)?;
            return self.exchange(terms, TokenRequest::ClientCredentials);
        }
        if !self.config.may_log_in && !matches!(self.goal.need, Need::Login) {
            return Err(Error::LoginRequired);
        }
        if let Some(failure) = &self.saved.failed_login
            && failure.at > self.goal.asked_at
        {
            return Err(Error::OtherLoginFailed(failure.message.clone()));
        }
        plan.issuer().require_pkce()?;
        let previous = match self.resumable_login(&plan) {
            Some(login) => login.terms().redirect_uri.clone(),
            None => plan.previous_redirect_uri().map(str::to_owned),
        };
        self.steps.push_back(Step::Listen { previous });
        Ok(State::Listening(plan))
    }

    /// The login of a process that ended while the user was in the browser.
    fn resumable_login(&self, plan: &Plan) -> Option<&PendingLogin> {
        let login = self.saved.pending_login.as_ref()?;
        let is_resumable = !matches!(self.goal.need, Need::Login)
            && login.is_open(self.now)
            && login.terms().suit(&self.config)
            && plan.is_met_by(login);
        is_resumable.then_some(login)
    }

    fn handle_redirect_uri(&mut self, plan: Box<Plan>, uri: String) -> Next {
        // The code travels to this URI, so the specification allows only HTTPS and loopback.
        let url = Url::parse(&uri)
            .map_err(|fault| Error::Invalid(format!("the redirect URI is not a URL: {fault}")))?;
        Network::Loopback.check_url(&url)?;
        if let Some(login) = self.resumable_login(&plan).cloned()
            && login.terms().redirect_uri.as_ref() == Some(&uri)
        {
            self.steps
                .push_back(Step::Authorize(login.authorization(true)));
            return Ok(State::Authorizing(Box::new(login)));
        }
        if let Some(client) = plan.client()
            && client.allows(&uri, plan.scopes(), self.login_deadline())
        {
            return self.open_login(&plan, client.clone(), uri);
        }
        let registration = DynamicRegistration::new(plan.issuer(), uri, plan.scopes())?;
        let fetch = registration.request(&self.config, plan.issuer(), self.goal.network)?;
        self.fetch(fetch, State::Registering(plan, registration))
    }

    fn handle_registration(
        &mut self,
        plan: &Plan,
        registration: &DynamicRegistration,
        fetched: Fetched,
    ) -> Next {
        match registration.read_response(&fetched?, plan.issuer()) {
            Ok(client) => self.open_login(plan, client, registration.redirect_uri().to_owned()),
            Err(Error::RegistrationRefused(_)) if plan.is_assumed() => Err(Error::NoOAuth),
            Err(error) => Err(error),
        }
    }

    fn login_deadline(&self) -> Time {
        self.now + self.config.login_timeout
    }

    fn open_login(&mut self, plan: &Plan, client: Client, redirect_uri: String) -> Next {
        let terms = plan.terms(client, Some(redirect_uri))?;
        // The user should not log in only to find that the code cannot be redeemed.
        self.goal.network.check_url(&terms.token_endpoint)?;
        let login = PendingLogin::new(
            terms,
            plan.issuer(),
            self.goal.network,
            &self.seed.0,
            self.login_deadline(),
        )?;
        self.saved.pending_login = Some(login.clone());
        self.save();
        self.steps
            .push_back(Step::Authorize(login.authorization(false)));
        Ok(State::Authorizing(Box::new(login)))
    }

    fn handle_callback(&mut self, login: &PendingLogin, callback: Result<String, Error>) -> Next {
        let request = login.read_callback(&callback?)?;
        // The browser has come back, so no other process could take this login over.
        self.saved.pending_login = None;
        self.save();
        self.exchange(login.terms().clone(), request)
    }

    fn exchange(&mut self, terms: Terms, request: TokenRequest) -> Next {
        let fetch = self.token_endpoint(&terms).request(&request)?;
        self.fetch(fetch, State::Exchanging(Box::new(terms), request))
    }

    fn handle_exchange(&mut self, terms: Terms, request: &TokenRequest, fetched: Fetched) -> Next {
        let issued = self
            .token_endpoint(&terms)
            .read_response(request, &fetched?)?;
        let grant = Grant::new(terms, issued, self.now);
        let token = grant.token();
        self.saved.failed_login = None;
        self.save_grant(grant);
        self.finish(Some(token))
    }

    fn record_failed_login(&mut self, error: &Error) {
        self.saved.pending_login = None;
        self.saved.failed_login = Some(FailedLogin {
            at: self.now,
            message: error.to_string(),
        });
        self.save();
    }

    fn log_out(&mut self) -> Next {
        let grant = std::mem::take(&mut self.saved).grant;
        self.save();
        let revocation = grant.and_then(|grant| {
            // Revoking a refresh token ends its access tokens too (RFC 7009, section 2.1).
            let token = grant.refresh_token().unwrap_or(grant.access_token());
            self.token_endpoint(grant.terms()).revoke(token)
        });
        match revocation {
            Some(fetch) => self.fetch(fetch, State::Revoking),
            None => self.finish(None),
        }
    }

    fn token_endpoint<'a>(&'a self, terms: &'a Terms) -> TokenEndpoint<'a> {
        TokenEndpoint {
            terms,
            config: &self.config,
            network: self.goal.network,
            seed: &self.seed.0,
            now: self.now,
        }
    }

    fn save_grant(&mut self, grant: Grant) {
        self.saved.grant = Some(grant);
        self.save();
    }

    fn save(&mut self) {
        self.steps
            .push_back(Step::Save(Box::new(self.saved.clone())));
    }

    fn fetch(&mut self, fetch: Fetch, waiting: State) -> Next {
        self.steps.push_back(Step::Fetch(fetch));
        Ok(waiting)
    }

    fn finish(&mut self, token: Option<Token>) -> Next {
        self.steps.push_back(Step::Done(Ok(token)));
        Ok(State::Done)
    }

    fn enter(&mut self, next: Next) {
        match next {
            Ok(state) => self.state = state,
            Err(error) => self.steps.push_back(Step::Done(Err(error))),
        }
    }
}

fn token_refused(challenge: &Challenge, grant: &Grant) -> Error {
    let refusal = ErrorResponse {
        code: challenge.error.clone().unwrap_or("HTTP 401".to_owned()),
        description: challenge.description.clone(),
    };
    Error::TokenRefused(refusal.without(&[grant.access_token().expose()]))
}

/// The code verifier follows from the seed, so `Debug` hides it.
struct SecretSeed(Seed);

impl std::fmt::Debug for SecretSeed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Seed(..)")
    }
}
