#!/bin/bash
# The batch script of every Slurm job. $1 is the run directory, whose files run_directory.rs describes, and $2 is the
# SHA-256 digest of the invocation file.
# The script is constant: item text is read from the invocation file into variables, and is never evaluated.
# Variable names have a prefix so that they do not overwrite the environment that the command inherits.

readonly poll_run_directory=$1 poll_digest=$2
set -o noclobber

# Waits up to 5 s for the path $1. Opening each ancestor makes an NFS client drop its cached lookups.
wait_for_path() {
    local poll_deadline=$((SECONDS + 5)) poll_ancestor
    until [[ -e $1 ]]; do
        ((SECONDS < poll_deadline)) || return 1
        poll_ancestor=$1
        while [[ $poll_ancestor == /*/* ]]; do
            poll_ancestor=${poll_ancestor%/*}
            : 2> /dev/null < "$poll_ancestor"
        done
        sleep 0.2
    done
}

# Writes $1 to the status file. The final newline marks it as complete.
write_status() {
    printf '%s\n' "$1" > "$poll_run_directory/status"
}

# Sets poll_now_ms. Before version 5, bash has only whole seconds.
read_clock() {
    local poll_microseconds=${EPOCHREALTIME:-$SECONDS.000000}
    poll_now_ms=$((10#${poll_microseconds//[!0-9]/} / 1000))
}

# Succeeds if a process that the command started is alive, other than this script.
has_descendants() {
    grep -qszFx -- "POLL_OUT=$poll_output_directory" /proc/[0-9]*/environ
}

# Succeeds if a process on this node has a file below $poll_real_path open, or its working directory there.
is_output_directory_in_use() {
    find /proc/[0-9]*/{fd,cwd} -maxdepth 1 -type l -printf '%l/\n' 2> /dev/null | grep -qF -- "$poll_real_path/"
}

# Waits for the processes that may still write results, and flushes the results. Slurm kills what remains when this
# script exits, and only this node can flush its own page cache.
complete_results() {
    local poll_deadline=$((SECONDS + 5)) poll_real_path poll_results
    while ((SECONDS < poll_deadline)) && has_descendants; do
        sleep 0.1
    done
    cd -P -- "$poll_output_directory" 2> /dev/null || return 0
    poll_real_path=$PWD
    cd / || return
    shopt -s nullglob dotglob
    poll_results=("$poll_real_path"/*)
    ((${#poll_results[@]} > 0 || SECONDS >= poll_deadline)) || return 0
    while is_output_directory_in_use; do
        sleep 1
    done
    find "$poll_real_path" -type f -readable -exec sync -- {} +
}

# Exit code 201 is EXIT_RUN_DIRECTORY_MISSING in run_directory.rs.
wait_for_path "$poll_run_directory" || exit 201
# The exclusive create fails if the poller has revoked the run, or if another Slurm job has executed it.
echo "$SLURM_JOB_ID" > "$poll_run_directory/lock" || exit 1

# The digest came through Slurm, so a user who can replace the run directory cannot choose the command.
poll_records=()
while IFS= read -r -d '' poll_record; do
    poll_records+=("$poll_record")
done < "$poll_run_directory/invocation"
if [[ $(printf '%s\0' "${poll_records[@]}" | sha256sum) != "$poll_digest "* ]]; then
    write_status "corrupt-invocation $poll_run_directory/invocation"
    exit 1
fi

poll_arguments=() poll_variables=() poll_removed_variables=() poll_paths=() poll_stdin=/dev/null
for poll_record in "${poll_records[@]}"; do
    poll_value=${poll_record#*=}
    case ${poll_record%%=*} in
        argument) poll_arguments+=("$poll_value") ;;
        set) poll_variables+=("$poll_value") ;;
        unset) poll_removed_variables+=("$poll_value") ;;
        cwd) poll_working_directory=$poll_value poll_paths+=("$poll_value") ;;
        out) poll_output_directory=$poll_value poll_paths+=("$poll_value") ;;
        require) poll_paths+=("$poll_value") ;;
        stdin) poll_stdin=$poll_value ;;
    esac
done

for poll_path in "${poll_paths[@]}"; do
    if ! wait_for_path "$poll_path"; then
        write_status "missing-path $poll_path"
        exit 1
    fi
done
if ! cd -- "$poll_working_directory"; then
    write_status "missing-path $poll_working_directory"
    exit 1
fi

apply_environment() {
    unset -v -- "${poll_removed_variables[@]}"
    export -- "${poll_variables[@]}"
}

if ! (apply_environment && [[ -x $(type -P -- "${poll_arguments[0]}") ]]); then
    write_status "missing-program ${poll_arguments[0]}"
    exit 127
fi

# Slurm sends SIGTERM to every process of a job that it ends. A command may exit 0 on that signal, so no status is
# written after it. Bash runs the trap once the command has exited, which leaves the command its time to clean up.
trap 'exit 143' TERM
read_clock
poll_started_ms=$poll_now_ms
(apply_environment && exec -- "${poll_arguments[@]}") < "$poll_stdin" > "$poll_run_directory/output" 2>&1
poll_exit_code=$?
read_clock
poll_duration_ms=$((poll_now_ms - poll_started_ms))

if ((poll_exit_code == 0)); then
    # 74 is EX_IOERR.
    complete_results 2>> "$poll_run_directory/output" || poll_exit_code=74
fi
write_status "exit $poll_exit_code $((poll_duration_ms > 0 ? poll_duration_ms : 0))" || exit 1
exit "$poll_exit_code"
