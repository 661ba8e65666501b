#!/bin/sh
# Promotes a set of skills to three mirrors in a git work tree and to a store that agents read,
# then takes both back. Needs jq, and saga-overlay and its Python on the PATH.
#
#   sh promote.sh CANDIDATE REPOSITORY SERVED [--storage-option=KEY=VALUE]...
#
# The storage options are for SERVED, which is a URL or a directory.
set -eu

candidate=$1 repository=$2 served=$3
shift 3
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

# Runs a command and keeps its answer. A failure ends the script with the command's exit code.
run() {
    saga-overlay "$@" --json >"$work/answer.json" || {
        code=$?
        jq '.error // .counts' "$work/answer.json" >&2
        exit "$code"
    }
}
answer() { jq -r "$1" "$work/answer.json"; }

run freeze "$candidate" "$work/frozen"
digest=$(answer .digest)
echo "frozen: $digest"

mirrors='--into skills --into .agents/skills --into .claude/skills --prune'
run plan "$work/frozen" "$repository" $mirrors --git-ref HEAD -o "$work/plan.json"
echo "planned: $(answer '.plan.targets[0].changes | length') changes"

# Evaluate "$work/frozen" and review "$work/plan.json" here.

run apply "$work/frozen" "$repository" --plan "$work/plan.json" --label "promote $digest"
promoted=$(answer 'select(.undo).commit.id')
run plan "$work/frozen" "$repository" $mirrors --check
echo "promoted: $digest"

run apply "$work/frozen" "$served" --into skills --prune --expect-digest "$digest" "$@"
published=$(answer 'select(.undo).commit.id')
seen=$(python "$(dirname "$0")/serve.py" "$served" "$@")
echo "served: $seen"
[ "$seen" = "$digest" ]

# An apply that changed nothing has nothing to undo.
[ -z "$published" ] || run undo "$served" --id "$published" "$@"
[ -z "$promoted" ] || run undo "$repository" --id "$promoted"
echo undone
