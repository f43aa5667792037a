//! Finds one ID among many.

use crate::Json;

/// An ID in its plainest spelling, so that comparing it with many others decodes nothing.
///
/// Two keys are equal if [`Json::same_id`] holds for their IDs.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct IdKey(Box<str>);

impl IdKey {
    pub(crate) fn of(id: Json<'_>) -> Self {
        if id.text().contains('\\')
            && let Ok(respelled) = serde_json::to_string(&id.string())
            && id.same_id(Json::trusted(&respelled))
        {
            return Self(respelled.into());
        }
        Self(id.text().into())
    }
}
