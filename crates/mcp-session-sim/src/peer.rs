//! A client of either kind, as the rest of the world sees it.

use mcp_session_core::Time;

use crate::ledger::Ledger;
use crate::net::{Dialer, LinkId};
use crate::raw::Raw;
use crate::real::Real;
use crate::{Kind, Op};

pub(crate) enum Peer {
    Raw(Box<Raw>),
    Real(Box<Real>),
}

impl Peer {
    pub(crate) fn open(index: usize, kind: Kind, ledger: &mut Ledger, dialer: &mut Dialer) -> Self {
        match kind {
            Kind::Real(_) | Kind::RealHttpSse => Self::Real(Real::open(index, kind, ledger).into()),
            _ => Self::Raw(Raw::open(index, kind, ledger, dialer).into()),
        }
    }

    pub(crate) fn raw(&self) -> Option<&Raw> {
        if let Self::Raw(raw) = self {
            Some(raw)
        } else {
            None
        }
    }

    pub(crate) fn raw_mut(&mut self) -> Option<&mut Raw> {
        if let Self::Raw(raw) = self {
            Some(raw)
        } else {
            None
        }
    }

    pub(crate) fn real(&self) -> Option<&Real> {
        if let Self::Real(real) = self {
            Some(real)
        } else {
            None
        }
    }

    pub(crate) fn real_mut(&mut self) -> Option<&mut Real> {
        if let Self::Real(real) = self {
            Some(real)
        } else {
            None
        }
    }

    pub(crate) fn apply(&mut self, op: Op, ledger: &mut Ledger, dialer: &mut Dialer) -> Option<()> {
        match self {
            Self::Raw(raw) => raw.apply(op, ledger, dialer),
            Self::Real(real) => real.apply(op, ledger, dialer),
        }
    }

    pub(crate) fn cancel(
        &mut self,
        call: usize,
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) -> Option<()> {
        match self {
            Self::Raw(raw) => raw.cancel(call, ledger, dialer),
            Self::Real(real) => real.cancel(call, ledger),
        }
    }

    pub(crate) fn handle_data(
        &mut self,
        link: LinkId,
        bytes: &[u8],
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) {
        match self {
            Self::Raw(raw) => raw.handle_data(link, bytes, ledger, dialer),
            Self::Real(real) => real.handle_data(link, bytes, ledger.now),
        }
    }

    pub(crate) fn handle_closed(&mut self, link: LinkId, fault: Option<&str>, now: Time) {
        match self {
            Self::Raw(raw) => raw.handle_closed(link),
            Self::Real(real) => real.handle_closed(link, fault, now),
        }
    }

    pub(crate) fn owes_answers(&self) -> bool {
        match self {
            Self::Raw(raw) => raw.owes_answers(),
            Self::Real(real) => real.owes_answers(),
        }
    }
}
