//! Closes an inotify instance without blocking.

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// Removes `watches` and closes `inotify`.
///
/// The last close of an instance sleeps for 5 to 20 ms while the kernel frees its watches, which
/// would be most of a stop. So the last reference is sent into a socket that references itself, and
/// the kernel's garbage collector for unix sockets performs that close.
pub fn release(inotify: OwnedFd, watches: impl IntoIterator<Item = i32>) {
    for watch in watches {
        let _ = rustix::fs::inotify::remove_watch(&inotify, watch);
    }
    let Ok((sender, receiver)) = UnixStream::pair() else {
        return;
    };
    let descriptors = [inotify.as_fd(), receiver.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let _ = sendmsg(
        &sender,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::DONTWAIT,
    );
    // `sender` is closed last, because that starts the garbage collector.
    drop((inotify, receiver, sender));
}
