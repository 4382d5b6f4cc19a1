//! The facts about the host that a schedule depends on.

use std::path::PathBuf;
use std::sync::LazyLock;

/// Identifies where and in which boot the poller runs.
pub struct HostIdentity {
    /// Differs after a reboot, and after a restart of the poller's container.
    pub boot_id: String,
    /// The host name and working directory. They seed the jitter, so that pollers with one config
    /// choose different delays.
    pub location: (Vec<u8>, PathBuf),
}

impl HostIdentity {
    /// Returns this process's identity, which is read once.
    pub fn get_current() -> &'static Self {
        static CURRENT: LazyLock<HostIdentity> = LazyLock::new(|| HostIdentity {
            boot_id: read_boot_id(),
            location: (
                std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default(),
                std::env::current_dir().unwrap_or_default(),
            ),
        });
        &CURRENT
    }
}

/// Combines the kernel's boot ID with the start time of pid 1, which a container has its own of.
fn read_boot_id() -> String {
    // Without the kernel's ID, every start of the poller counts as a boot.
    let kernel_id = procfs::sys::kernel::random::boot_id()
        .unwrap_or_else(|_| crate::util::generate_random().to_string());
    // `hidepid` hides pid 1 from other users.
    match procfs::process::Process::new(1).and_then(|init| init.stat()) {
        Ok(stat) => format!("{} {}", kernel_id.trim(), stat.starttime),
        Err(_) => kernel_id.trim().to_owned(),
    }
}
