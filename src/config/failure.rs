//! Why the process stops before it serves, with the exit code memcached uses for that cause.

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// 0 is not an error: `message` is what `-h`, `-V` or `-i` asked for, and belongs on stdout.
    pub code: u8,
    pub message: String,
}

impl Failure {
    pub fn answer(message: impl Into<String>) -> Self {
        Self { code: 0, message: message.into() }
    }

    /// An option or a file that cannot be understood.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self { code: 1, message: message.into() }
    }

    /// Options that are out of bounds or contradict each other (`EX_USAGE`).
    pub fn usage(message: impl Into<String>) -> Self {
        Self { code: 64, message: message.into() }
    }

    /// `EX_NOUSER`.
    pub fn no_user(message: impl Into<String>) -> Self {
        Self { code: 67, message: message.into() }
    }

    /// The system refused something (`EX_OSERR`).
    pub fn system(message: impl Into<String>) -> Self {
        Self { code: 71, message: message.into() }
    }
}
