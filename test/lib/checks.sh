# shellcheck shell=bash
# Running checks and counting their results.

# record_result pass|fail|skip NAME [NOTE]
record_result() {
  local line="${1^^} $SUITE: $2${3:+ ($3)}"
  printf '%s\n' "$line" >>"$RESULTS"
  printf '%s\n' "$line"
}

# skip NAME REASON
skip() { record_result skip "$1" "$2"; }

# fail MESSAGE and skip_check REASON end a check from inside.
fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

skip_check() {
  printf '%s\n' "$*" >&2
  exit "$SKIP_STATUS"
}

# Runs a command for at most $TIMEOUT seconds, then kills the processes that it left running.
# Sets the caller's log, status and note.
run_with_timeout() {
  local name=$1 timeout=${TIMEOUT:-$DEFAULT_TIMEOUT} start=$SECONDS scratch group
  shift
  log=$LOGS/${name//[^[:alnum:]=+.-]/_}.log
  scratch=$(mktemp -d)
  # timeout leads a process group of its own.
  (cd "$scratch" && SCRATCH=$scratch exec timeout -k 2 "$timeout" "$CALL" "$@") \
    >"$log" 2>&1 </dev/null &
  group=$!
  status=0
  wait "$group" 2>/dev/null || status=$?
  kill -KILL -- "-$group" 2>/dev/null || true
  rm -rf "$scratch"
  note="$((SECONDS - start)) s"
  if ((status && SECONDS - start >= timeout)); then
    note="timed out after $timeout s"
  elif ((status)); then
    note="status $status"
  fi
}

# Records a failure together with the text on standard input, in one write.
record_failure() {
  local text
  text=$(record_result fail "$@" && tail -n "${LOG_LINES:-60}" | sed 's/^/    /')
  printf '%s\n' "$text"
}

# [TIMEOUT=SECONDS] check NAME COMMAND...: passes if the command succeeds in time.
check() {
  local log status note
  run_with_timeout "$@"
  case $status in
    0) record_result pass "$1" "$note" ;;
    "$SKIP_STATUS") skip "$1" "$(tail -n 1 "$log")" ;;
    *) record_failure "$1" "$note" <"$log" ;;
  esac
}

# [TIMEOUT=SECONDS] gtest NAME COMMAND...: counts each test in the JSON report of a GoogleTest
# program. A crash or a timeout leaves no report, and counts as a failure. So do a nonzero status
# after the last test (as from a sanitizer) and a run of no tests.
gtest() {
  local log status note report_directory test_rows result test messages
  local -A count=([pass]=0 [skip]=0 [fail]=0)
  # The program may run as another user.
  report_directory=$(mktemp -d) && chmod 777 "$report_directory"
  GTEST_OUTPUT=json:$report_directory/report.json run_with_timeout "$@"
  test_rows=$(parse_gtest_report "$report_directory/report.json" 2>/dev/null) || test_rows=''
  rm -rf "$report_directory"
  if ((status == SKIP_STATUS)); then
    skip "$1" "$(tail -n 1 "$log")"
    return
  fi
  while IFS=$'\t' read -r result test messages && [[ $result ]]; do
    count[$result]=$((count[$result] + 1))
    case $result in
      pass) record_result pass "$1: $test" >/dev/null ;;
      skip) skip "$1: $test" "$(find_skip_reason "$test" "$log")" ;;
      fail) printf '%b\n' "$messages" | record_failure "$1: $test" ;;
    esac
  done <<<"$test_rows"
  if ((status && !count[fail])); then
    record_failure "$1" "$note" <"$log"
  elif [[ -z $test_rows ]]; then
    record_failure "$1" "no test result was reported" <"$log"
  fi
  printf '%s: %s: %d tests passed (%s)\n' "$SUITE" "$1" "${count[pass]}" "$note"
}

# parse_gtest_report FILE: prints the result, name and failure messages of each test, between tabs.
parse_gtest_report() {
  jq -r '.testsuites[].testsuite[] | [
    if .failures then "fail" elif .result == "COMPLETED" then "pass" else "skip" end,
    "\(.classname).\(.name)", ([.failures[]?.failure] | join("\n"))] | @tsv' "$1"
}

# find_skip_reason TEST LOG: GoogleTest 1.12 omits the message of GTEST_SKIP from its JSON report.
find_skip_reason() {
  awk -v test="$1" '$NF == test { is_running = 1 }
    is_running && /Skipped$/ { getline; print; exit }' "$2"
}

# [JOBS=N] spawn check|gtest ...: runs it beside others. For checks that mostly sleep and share no
# port. `wait` waits for them, and so does the end of the suite.
spawn() {
  while (($(jobs -rp | wc -l) >= ${JOBS:-4})); do wait -n || true; done
  "$@" &
}

# wait_until COMMAND...: repeats the command until it succeeds; the check's timeout bounds the wait.
wait_until() {
  until "$@"; do sleep 0.05; done
}

# expect_output REGEX COMMAND...: the command succeeds and prints a matching line.
expect_output() {
  local output status=0
  output=$("${@:2}" 2>&1) || status=$?
  printf '%s\n' "$output"
  ((status == 0)) || fail "$2 exited with status $status"
  grep -Eq -- "$1" <<<"$output" || fail "no line matches: $1"
}

# expect_error REGEX COMMAND...: the command fails, without a crash, and prints one matching line.
expect_error() {
  local output status=0
  output=$("${@:2}" 2>&1) || status=$?
  printf '%s\n' "$output"
  ((status > 0 && status < 124)) || fail "$2 exited with status $status"
  [[ $output != *$'\n'* && $output =~ $1 ]] || fail "expected one line that matches: $1"
}
