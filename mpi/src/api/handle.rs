//! Converting handles to integers and back.

use crate::{
    ffi::{export::symbols, handle::Handle},
    object::{completed, request::Request},
};

symbols!("Request_toint", fn(handle: Handle<Request>) -> i32 { completed::to_int(handle) });
symbols!("Request_fromint", fn(int: i32) -> Handle<Request> { completed::from_int(int) });

macro_rules! integer_calls {
    ($($name:literal: $type:ty,)*) => {$(
        symbols!(concat!($name, "_toint"), fn(handle: Handle<$type>) -> i32 { handle.to_int() });
        symbols!(concat!($name, "_fromint"), fn(int: i32) -> Handle<$type> { Handle::from_int(int) });
    )*};
}
integer_calls! {
    "Comm": crate::object::comm::Comm,
    "Errhandler": crate::object::errhandler::Errhandler,
    "Group": crate::object::group::Group,
    "Info": crate::object::info::Info,
    "Message": crate::object::message::Message,
    "Op": crate::object::operation::Operation,
    "Session": crate::object::session::Session,
    "File": super::unsupported::File,
    "Type": crate::object::datatype::Datatype,
    "Win": crate::object::window::Win,
}
