# The command under test, in all three modes. It records each attempt in `journal`, and writes two
# results per item, in two halves. It prints nothing, so the death of its poller does not end it.
#
# The last digit of an item's name selects a behaviour:
#   1, 5, 9  It is slow.
#   2        It exits at once, and a child writes the second half of the results.
#   4        The first attempt fails, and leaves a child that holds a lock.
#   6        The first attempt replaces its claimed input, and fails.
#   7        The first attempt fails.
#   8        It overwrites its claimed input, and succeeds.

# Succeeds once for each item.
is_first_attempt() {
    [ ! -e "attempted/$name" ] && : >"attempted/$name"
}

start_item() {
    name=${item##*/} text=$item
    case $item in /*) read -r text <"$item" ;; esac
    [ -z "$HAS_SIDECAR" ] || [ -e "$item.ok" ] || text="no sidecar"
    printf '%s ' "$text" >>"$out/$name.a"
    printf '%s ' "$text" >>"$out/$name.b"
    case $name in
    *[159]) sleep 0.02 ;;
    *2) is_backgrounded=yes ;;
    *4)
        exec 8>"locks/$name"
        flock -n 8 || echo "overlap $name $GENERATION lock" >>journal
        if is_first_attempt; then
            verdict=failed
            sleep 0.4 3>>"$out/$name.a" >/dev/null &
        fi
        exec 8>&-
        ;;
    *6)
        if [ -n "$MAY_EDIT" ] && is_first_attempt; then
            verdict=failed
            mv "$item" "$item.original" && echo damaged >"$item"
        fi
        ;;
    *7) ! is_first_attempt || verdict=failed ;;
    *8) [ -z "$MAY_EDIT" ] || echo edited >"$item" ;;
    esac
}

finish_items() {
    for item; do
        name=${item##*/}
        [ $verdict = failed ] || { echo whole >>"$out/$name.a" && echo whole >>"$out/$name.b"; }
        echo "end $name $GENERATION $verdict" >>journal
    done
}

# run_attempt ID OUT ITEM...
run_attempt() {
    id=$1 out=$2 verdict=ok is_backgrounded=
    shift 2
    for item; do
        echo "begin ${item##*/} $GENERATION $id" >>journal
    done
    for item; do
        start_item
    done
    if [ -e "killed/$GENERATION" ]; then
        # Outlast the start of the next poller, so that it has a command to wait for.
        verdict=orphaned
        sleep 0.15
    fi
    if [ -n "$is_backgrounded" ] && [ $verdict != failed ]; then
        { sleep 0.03 && finish_items "$@"; } 3>>"$out/$name.a" >/dev/null &
    else
        finish_items "$@"
    fi
    [ $verdict != failed ]
} 2>/dev/null

read_field() {
    value=${line#*\"$1\":\"}
    value=${value%%\"*}
}

if [ $# -gt 0 ]; then
    run_attempt "${POLL_ID:-none}" "$POLL_OUT" "$@"
    exit
fi
while read -r line; do
    read_field id && id=$value
    read_field out && out=$value
    read_field item
    if run_attempt "$id" "$out" "$value"; then echo ok; else echo retry; fi
done
