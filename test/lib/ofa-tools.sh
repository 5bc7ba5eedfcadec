# shellcheck shell=bash
# Debian's DAPL tools as server and client, on the entry "dapple". Most of them exit with 0 after
# a failure, and skip what a provider does not advertise, so their output is checked.

readonly ERROR_PATTERN="\berr\b|error|fail|warn|unexpected|unknown|couldn't|cannot|\bbad\b| returned DAT_"
readonly EXCHANGE_PORT=15828

# with_wrappers SERVER_WRAPPER CLIENT_WRAPPER COMMAND...: gives each side a wrapper, such as "on_path rud".
with_wrappers() { SERVER_WRAPPER=$1 CLIENT_WRAPPER=$2 "${@:3}"; }
# shellcheck disable=SC2086
as_server() { ${SERVER_WRAPPER:-} stdbuf -oL "$@"; }
# shellcheck disable=SC2086
as_client() { ${CLIENT_WRAPPER:-} stdbuf -oL "$@"; }

get_server_host() { [[ $SIDE == guest ]] && echo 10.77.0.1 || echo "${SERVER_HOST:-127.0.0.1}"; }

assert_both_logs_match() {
  grep -Eq -- "$1" server.log && grep -Eq -- "$1" client.log && return
  fail "server.log and client.log must both match: $1"
}

get_success_text() {
  local -A text=([dtest]='DAPL Test Complete. PASSED' [dtestcm]='DAPL Connection Test Complete'
    [dtestx]='IB extension test - (immed/atomic|UD) test PASSED')
  echo "${text[$1]}"
}

# run_dtest_pair SERVER_PREFIX CLIENT_PREFIX dtest|dtestcm|dtestx OPTION...: the prefix is dapple-,
# or empty for Debian's tool. Its dtest -c puts two EVDs on one CNO, and warns whenever the other
# one fires first.
run_dtest_pair() {
  local client=(-h "$(get_server_host)")
  [[ $3 != dtestx ]] || client+=(-c)
  run_pair --port "$EXCHANGE_PORT" --reject "$ERROR_PATTERN|skip" --expect "$(get_success_text "$3")" \
    --allow 'WARNING: CNO notification: without EVD' \
    as_server "$1$3" -P dapple -s "${@:4}" -- as_client "$2$3" -P dapple "${client[@]}" "${@:4}"
}

# run_ofa_dtest OPTION...
run_ofa_dtest() {
  run_dtest_pair '' '' dtest "$@"
  [[ " $* " == *' -'[wWD]' '* ]] || assert_both_logs_match 'PING DATA with SEND MSG'
}

# run_ofa_dtestcm OPTION...
run_ofa_dtestcm() { run_dtest_pair '' '' dtestcm "$@"; }

# run_ofa_dtestx OPTION...
run_ofa_dtestx() {
  run_dtest_pair '' '' dtestx "$@"
  [[ " $* " == *' -'[uU]' '* ]] && return
  assert_both_logs_match 'CMP_SWAP test - PASSED'
  assert_both_logs_match 'FETCH_ADD test - PASSED'
}

# run_ofa_dtestsrq by_host|by_qpn OPTION...
run_ofa_dtestsrq() {
  run_pair --ready 'ready on port' --reject "$ERROR_PATTERN" --expect 'DAPL .*SRQ Test Complete' \
    as_server dtestsrq -P dapple -s "${@:2}" -- "dtestsrq_$1" "${@:2}"
}

dtestsrq_by_host() { as_client dtestsrq -P dapple -h "$(get_server_host)" "$@"; }

dtestsrq_by_qpn() {
  [[ $(<server.log) =~ \(QPN\)=(0x[0-9a-f]+),\ port\(LID\)=(0x[0-9a-f]+) ]]
  as_client dtestsrq -P dapple -q "${BASH_REMATCH[1]}" -l "${BASH_REMATCH[2]}" "$@"
}

# run_ofa_dapltest SUCCESS_TEXT CLIENT_OPTION...
run_ofa_dapltest() {
  run_pair --ready 'Service Point Ready' --reject "$ERROR_PATTERN" --server Exiting --client "$1" \
    as_server dapltest -T S -D dapple -- dapltest_then_quit "${@:2}"
}

dapltest_then_quit() {
  as_client dapltest "${@:1:2}" -D dapple -s "$(get_server_host)" "${@:3}"
  as_client dapltest -T Q -D dapple -s "$(get_server_host)"
}
