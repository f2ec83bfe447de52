//! The grammar of `watch`.

use super::words::number;
use crate::protocol::watch::{Topic, Topics, Watch};

/// In the order in which memcached tries abbreviations. Nothing that happens here belongs to a `None`.
const TOPICS: [(&str, Option<Topic>); 11] = [
    ("rawcmds", None),
    ("evictions", Some(Topic::Evictions)),
    ("fetchers", Some(Topic::Fetchers)),
    ("mutations", Some(Topic::Mutations)),
    ("sysevents", None),
    ("connevents", Some(Topic::Connections)),
    ("proxyreqs", None),
    ("proxyevents", None),
    ("proxyuser", None),
    ("deletions", Some(Topic::Deletions)),
    ("expirations", Some(Topic::Expirations)),
];

pub fn parse<'a>(arguments: &[&'a [u8]]) -> Result<Watch<'a>, &'static str> {
    let (mut topics, mut prefix, mut sample) = (None::<Topics>, None, 1);
    for word in arguments {
        if let Some(given) = word.strip_prefix(b"prefix=") {
            if prefix.replace(given).is_some() {
                return Err("CLIENT_ERROR watch takes one prefix");
            }
        } else if let Some(given) = word.strip_prefix(b"sample=") {
            sample = number(given).filter(|&n| n > 0).ok_or("CLIENT_ERROR sample must be 1 or more")?;
        } else {
            let (_, topic) =
                TOPICS.iter().find(|(name, _)| name.as_bytes().starts_with(word)).ok_or("ERROR")?;
            let so_far = topics.unwrap_or_default();
            topics = Some(topic.map_or(so_far, |topic| so_far.with(topic)));
        }
    }
    let topics = topics.unwrap_or(Topics::default().with(Topic::Fetchers));
    Ok(Watch { topics, prefix: prefix.unwrap_or_default(), sample })
}
