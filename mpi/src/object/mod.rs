//! The objects behind MPI's handles, and the state of the library. Nothing here exports a symbol.

pub mod attribute;
pub mod collective;
pub mod comm;
pub mod completed;
pub mod compound;
pub mod datatype;
pub mod errhandler;
pub mod generalised;
pub mod group;
pub mod hardware;
pub mod info;
pub mod message;
pub mod operation;
pub mod partitioned;
pub mod request;
pub mod runtime;
pub mod send_buffer;
pub mod session;
pub mod topology;
pub mod window;
