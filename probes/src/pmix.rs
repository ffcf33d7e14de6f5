//! Asks the launcher's PMIx server on which hosts the ranks of this job run.
//!
//! libpmix is loaded at run time, in a child: it starts threads, and may hang or crash.

use std::error::Error;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

use crate::child::Runner;
use crate::{Fault, FaultKind, Reading};

/// The hidden command that calls [`answer`].
pub const CHILD_COMMAND: &str = "ask-pmix";
/// Marks the child's output lines that name a host, since libpmix may print lines too.
const MARK: &str = "host ";
const SONAME: &str = "libpmix.so.2";

/// `PMIX_HOSTNAME` and `PMIX_STRING` of pmix_common.h.
const HOSTNAME: &CStr = c"pmix.hname";
const STRING: u16 = 3;

/// PMIx's `pmix_proc_t`, which identifies a process by its job's namespace and its rank.
#[repr(C)]
struct Proc {
    namespace: [c_char; 256],
    rank: u32,
}

/// The start of a `pmix_value_t`, whose union holds a string if `kind` says so.
#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
}

type Init = unsafe extern "C" fn(*mut Proc, *mut c_void, usize) -> c_int;
type Get = unsafe extern "C" fn(
    *const Proc,
    *const c_char,
    *const c_void,
    usize,
    *mut *mut Value,
) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

/// Returns the hosts of the first `count` ranks. The child connects as this process's rank.
pub fn hosts(runner: &Runner, count: u32) -> Reading<Vec<String>> {
    let output =
        runner.output("PMIx", Runner::own_program(CHILD_COMMAND).arg(count.to_string()))?;
    let hosts: Vec<String> =
        output.lines().filter_map(|line| Some(line.strip_prefix(MARK)?.into())).collect();
    if hosts.len() != count as usize {
        return Err(Fault::malformed("PMIx", format!("{} hosts for {count} ranks", hosts.len())));
    }
    Ok(hosts)
}

/// Runs in the child: asks PMIx for the host of each rank, and returns the lines to print.
pub fn answer(count: u32) -> Reading<String> {
    let (init, get, finalize) = load().map_err(|error| {
        FaultKind::Unreadable.because(error.source().unwrap_or(&error).to_string())
    })?;
    let mut proc = Proc { namespace: [0; 256], rank: 0 };
    // SAFETY: the call fills in `proc`, and takes no list of options.
    succeeded("PMIx_Init", unsafe { init(&mut proc, null_mut(), 0) })?;
    let line = |rank| {
        proc.rank = rank;
        let mut value = null_mut();
        // SAFETY: the library is initialised, and the call only writes `value`.
        succeeded("PMIx_Get", unsafe { get(&proc, HOSTNAME.as_ptr(), null(), 0, &mut value) })?;
        // SAFETY: a value that was returned is the caller's, and is never freed.
        let value =
            unsafe { value.as_ref() }.filter(|it| it.kind == STRING && !it.string.is_null());
        let value = value.ok_or_else(|| Fault::malformed("PMIx_Get", "no host's name"))?;
        // SAFETY: the value is a string, which ends in NUL.
        Ok(format!("{MARK}{}\n", unsafe { CStr::from_ptr(value.string) }.to_string_lossy()))
    };
    let lines = (0..count).map(line).collect();
    // The launcher treats a rank as crashed if it exits without calling PMIx_Finalize.
    // SAFETY: the library is initialised, and the call takes no list of options.
    succeeded("PMIx_Finalize", unsafe { finalize(null(), 0) })?;
    lines
}

/// Loads libpmix, preferring Open MPI's bundled copy, which the loader would not find.
fn load() -> Result<(Init, Get, Finalize), libloading::Error> {
    let own = std::env::var_os("OMPI_LIBDIR_LOC").map(|folder| Path::new(&folder).join(SONAME));
    let path = own.filter(|it| it.exists()).unwrap_or_else(|| PathBuf::from(SONAME));
    // SAFETY: the library's initialisers have no preconditions, and the types are those of pmix.h.
    // The library is leaked, so the functions stay mapped.
    unsafe {
        let library = Box::leak(Box::new(Library::new(path)?));
        Ok((
            *library.get(c"PMIx_Init")?,
            *library.get(c"PMIx_Get")?,
            *library.get(c"PMIx_Finalize")?,
        ))
    }
}

fn succeeded(call: &str, status: c_int) -> Reading<()> {
    match status {
        0 => Ok(()),
        _ => Err(FaultKind::Unreadable.because(format!("{call} failed with status {status}"))),
    }
}
