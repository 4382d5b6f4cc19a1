//! The faults that can be planted in the test daemon.

/// Each is caught by every scenario tagged `@catches-NAME`, where NAME is in kebab case.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumIter, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    // Detaching
    NoFork,
    ParentStays,
    NoSetsid,
    ExitsSlowlyOnHangup,
    SingleFork,
    ZombieLeft,
    // Inheritance
    KeepsStdin,
    ClosesStdin,
    KeepsStdout,
    LeakedDescriptor,
    ClosesOnlyLowDescriptors,
    ChildKeepsDescriptor,
    KeepsSignalMask,
    KeepsIgnoredSignals,
    // Starting
    PidBeforeFork,
    LatePidfile,
    LateListen,
    ReadyBeforeChecks,
    FailureExitsZero,
    SilentFailure,
    BannerOnly,
    // The lock and the pidfile
    NoLock,
    LockOnPidfileOnly,
    LockInherited,
    RefusalExitsZero,
    ReplacesFirstInstance,
    StartTrustsPidfile,
    RefusesStalePidfile,
    ExitsAfterStaleStart,
    FollowsSymlink,
    FollowsSymlinkLate,
    BlocksOnFifo,
    LeavesPidfile,
    // Status
    StatusAlwaysFails,
    StatusAlwaysSucceeds,
    StatusTrustsHeartbeat,
    StatusTrustsPidfile,
    StatusDeletesPidfile,
    StatusTakesLock,
    // Stopping
    StopDoesNothing,
    StopTrustsPidfile,
    StopSendsInertSignal,
    StopReturnsEarly,
    StopReturnsJustEarly,
    StopAlwaysSucceeds,
    StopWithoutCont,
    IgnoresStop,
    // The log
    LogToNull,
    RelaysOnlyChildStderr,
    TruncatedLog,
    LogWithoutAppend,
    NeverReopensLog,
    // Under a supervisor
    Daemonizes,
    ExitsOnEndOfInput,
    NeedsHome,
    StopExitsNonzero,
    IgnoresInterrupt,
    LeavesChild,
    FailsWhenChildIsTerminated,
    WaitsForClients,
    NoReuseAddress,
    LogsToFile,
    BuffersOutput,
    ExitsOnClosedOutput,
    DiesOfHangup,
    ExitsOnContinue,
    ExitsOnClientReset,
    NeverReaps,
    // sd_notify(3)
    NeverReady,
    ReadyFromChild,
    NoAbstractSocket,
    RequiresNotifySocket,
    NoWatchdog,
    SlowWatchdog,
    LeaksNotifySocket,
    NoStopping,
    ReloadNeverReady,
    // As pid 1
    NoTerminationHandlers,
    ReapsOnlyOwnChildren,
    ReapsOnePerSignal,
    ExitsWithAnyChild,
}

impl Fault {
    /// The environment variable that names the planted fault.
    pub const VARIABLE: &str = "FAULT";

    pub fn is_on(self) -> bool {
        std::env::var(Self::VARIABLE).is_ok_and(|name| name.parse() == Ok(self))
    }

    pub fn is_off(self) -> bool {
        !self.is_on()
    }
}

/// Returns true if the planted fault is one of `faults`.
pub fn is_any_on<const N: usize>(faults: [Fault; N]) -> bool {
    faults.into_iter().any(Fault::is_on)
}
