//! Requests that have been parsed and wait to run, in order.
//!
//! A step refers to its key and value by their place in the connection's input, so nothing is copied
//! while that input is at hand. Rare options, large values and ready answers lie to the side.

use std::mem;
use std::ops::Range;

use crate::protocol::{Answer, Dialect, Form, Options, Request};
use crate::store::Body;

/// What a partition's hot table means for a request, as it stood when that was staged.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Heat {
    /// The table cannot answer it.
    Other,
    ColdRead,
    /// Its item is in some core's cache, and not worth a visit to load it ahead.
    HotWrite,
    HotRead,
    /// A hot read that offers its key to the table, if that does not have it.
    Nominee,
}

impl Heat {
    #[inline(always)]
    pub fn is_hot(self) -> bool {
        self >= Self::HotWrite
    }

    #[inline(always)]
    pub fn is_hot_read(self) -> bool {
        self >= Self::HotRead
    }

    pub fn is_read(self) -> bool {
        self == Self::ColdRead || self.is_hot_read()
    }
}

/// Where a request goes.
#[derive(Clone, Copy)]
pub struct Target {
    pub hash: u64,
    pub partition: u16,
    pub heat: Heat,
}

impl Target {
    const NOWHERE: Self = Self { hash: 0, partition: u16::MAX, heat: Heat::Other };

    #[inline(always)]
    pub fn is_answer(self) -> bool {
        self.partition == Self::NOWHERE.partition
    }
}

#[derive(Clone, Copy)]
struct Step {
    hash: u64,
    form: Form,
    key_at: u32,
    data_at: u32,
    data_len: u16,
    partition: u16,
    /// An index into `all_extras`, for [`Form::Other`].
    extras: u16,
    key_len: u8,
    heat: Heat,
    /// Its bytes are in `owned`, not in the input.
    is_owned: bool,
}
const _: () = assert!(size_of::<Step>() == 40);

pub enum StepExtras {
    Options(Options, Option<Body>),
    Answer(Answer, Dialect),
}

#[derive(Default)]
pub struct Steps {
    steps: Vec<Step>,
    all_extras: Vec<StepExtras>,
    owned: Vec<u8>,
}

impl Steps {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn owned_bytes(&self) -> usize {
        self.owned.len()
    }

    /// The request's bytes must lie in `input`. A [`Form::Other`] must follow its `push_extras`.
    #[inline(always)]
    pub fn push(&mut self, input: &[u8], request: Request, target: Target) {
        let place =
            |part: &[u8]| if part.is_empty() { 0 } else { part.as_ptr().addr() - input.as_ptr().addr() };
        self.push_at(place(request.key), place(request.data), false, request, target);
    }

    /// The same for bytes that lie anywhere, which it copies.
    pub fn push_owned(&mut self, request: Request, target: Target) {
        let key_at = self.owned.len();
        self.owned.extend_from_slice(request.key);
        self.owned.extend_from_slice(request.data);
        self.push_at(key_at, key_at + request.key.len(), true, request, target);
    }

    pub fn push_extras(&mut self, extras: StepExtras) {
        self.all_extras.push(extras);
    }

    pub fn push_answer(&mut self, answer: Answer, dialect: Dialect) {
        self.push_extras(StepExtras::Answer(answer, dialect));
        self.push_owned(Request::other(&[], &[]), Target::NOWHERE);
    }

    #[inline(always)]
    fn push_at(&mut self, key_at: usize, data_at: usize, is_owned: bool, request: Request, target: Target) {
        let Target { hash, partition, heat } = target;
        let extras = self.all_extras.len().wrapping_sub(1) as u16;
        // Unlike `push`, this builds the step in place.
        self.steps.extend(std::iter::once_with(|| Step {
            hash,
            form: request.form,
            key_at: key_at as u32,
            data_at: data_at as u32,
            data_len: request.data.len() as u16,
            partition,
            extras,
            key_len: request.key.len() as u8,
            heat,
            is_owned,
        }));
    }

    #[inline(always)]
    pub fn target(&self, index: usize) -> Target {
        let Step { hash, partition, heat, .. } = self.steps[index];
        Target { hash, partition, heat }
    }

    #[inline(always)]
    pub fn targets(&self, range: Range<usize>) -> impl Iterator<Item = Target> {
        self.steps[range].iter().map(|&Step { hash, partition, heat, .. }| Target { hash, partition, heat })
    }

    /// The request, and what lies to the side of it if it is a [`Form::Other`].
    #[inline(always)]
    pub fn get<'a>(&'a mut self, index: usize, input: &'a [u8]) -> (Request<'a>, Option<&'a mut StepExtras>) {
        let step = &self.steps[index];
        let bytes = if step.is_owned { &self.owned[..] } else { input };
        let part = |at: u32, len: usize| &bytes[at as usize..at as usize + len];
        let (key, data) = (part(step.key_at, step.key_len.into()), part(step.data_at, step.data_len.into()));
        let extras = matches!(step.form, Form::Other).then(|| &mut self.all_extras[usize::from(step.extras)]);
        (Request { form: step.form, key, data }, extras)
    }

    /// Moves a step to a list that can outlive `input`.
    pub fn move_to(&mut self, index: usize, input: &[u8], other: &mut Self) {
        let target = self.target(index);
        let (request, extras) = self.get(index, input);
        if let Some(extras) = extras {
            other.push_extras(mem::replace(extras, StepExtras::Answer(Answer::OK, Dialect::TEXT)));
        }
        other.push_owned(request, target);
    }

    #[inline]
    pub fn clear(&mut self) {
        self.steps.clear();
        self.all_extras.clear();
        self.owned.clear();
    }
}
