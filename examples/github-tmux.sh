#!/bin/sh
# One tmux session for each issue, running the command that is given as arguments.
#
#   poll start --daemon --github OWNER/REPO --label agent --authorized-user LOGIN \
#       --shell 'exec ./github-tmux.sh my-agent --some-flag'
#
# The issue and each later comment are pasted into the session, followed by Enter, and the session
# ends when the issue is closed. `tmux -L poll attach` shows the sessions. Needs tmux 3.2 and jq.
#
# Under systemd, run `tmux -D -L poll` as a service of its own, as docs/github.md shows. Otherwise
# the server is in the poller's unit, and a restart of that unit kills every session.
set -eu

event=$(cat)
get_field() { printf '%s\n' "$event" | jq -r "$1"; }
# A server of its own, so that the operator's sessions are never touched. -u keeps UTF-8 whole.
tmux() { command tmux -u -L "${TMUX_SERVER:-poll}" "$@"; }

# tmux would turn a dot into _, and so give the repos a.b and a_b one name.
session=$(get_field '"\(.host)/\(.repo)/\(.number)" | gsub("[.]"; "%2E")')
has_session() { tmux has-session -t "=$session" 2>/dev/null; }

if [ "$(get_field .state)" = closed ] && ! has_session; then
    exit 0
elif [ "$POLL_EVENT" = closed ]; then
    tmux kill-session -t "=$session"
    exit
fi

# A comment starts the session again if it has ended, or the host has rebooted.
has_session || tmux new-session -d -s "$session" -c "$PWD" -e "ISSUE=$POLL_ITEM" env -- "$@"

# Control characters are dropped, so that no text can press Ctrl-C or end the paste early.
get_field '
    def format_post: "\(.author): \(.body)";
    if .comment then .comment | format_post
    else [.url, .title, .body, (.thread[] | format_post)] | map(select(. // "" != "")) | join("\n") end
    | explode | map(select(. == 9 or . == 10 or (. >= 32 and . < 127) or . >= 160)) | implode
' | head -c -1 | tmux load-buffer -b "$POLL_ID" -
tmux paste-buffer -d -p -b "$POLL_ID" -t "=$session:"
tmux send-keys -t "=$session:" Enter
