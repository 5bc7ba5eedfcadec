# shellcheck shell=bash
# dapple-info.
export targets="libdapple.la tools/dapple-info test/system/open-entries"

# shellcheck source=test/lib/setups.sh
source "$TOP/test/lib/setups.sh"

host() {
  local test
  for test in manual_matches_table lists_interfaces_and_options rejects_invalid_flags checks_a_good_registry \
    explains_each_line agrees_with_libdat survives_a_crashing_registry \
    warns_of_late_entry; do
    spawn check "${test//_/ }" in_netns 65536 "$test"
  done
  spawn check "pings every printed address" in_two_netns 1500 with_entry "veth0 0" pings_what_is_printed
  spawn check "resolves and pings" in_two_netns 9000 with_entry "veth0 0 shm=off" resolves_and_pings
}

manual_matches_table() {
  "$INFO" --options --json >table
  jq -r 'to_entries[] | .key as $key | .value |
    "| `\($key)` | `\(.default)` | \(.range) | \(.help) |" +
    if .ofa_variable then " `\(.ofa_variable)` |" else "" end' table >rows
  sed -n '/^## Options/,/^## When/p' "$TOP/docs/configuration.md" | grep '^| `' | diff rows -
  jq -r 'to_entries[] | .key as $key | .value |
    ".BR \($key) \" (\(.range); default \(.default))\"", .help' table >rows
  sed 's/\\-/-/g' "$TOP/man/dapple.7" | grep -A 1 --no-group-separator '; default ' | diff rows -
}

lists_interfaces_and_options() {
  add_interface docker0 172.17.0.1/16
  add_interface eth5 10.2.0.1/24
  export DAPPLE_LINK=udp
  expect_output 'eth5 +yes +1500 .* 10.2.0.1' "$INFO"
  assert_json '.choice | .interface == "eth5" and (.reason | test("best interface"))' "$INFO"
  DAPL_IB_SL=3 with_entry "lo 0 spin=7" assert_json \
    '[.spin.value, .spin.source, .sl.source, .link.source, .shm.source] ==
     ["7", "dat.conf", "DAPL_IB_SL", "DAPPLE_LINK", "default"]' "$INFO" --options -P dapple
}

rejects_invalid_flags() {
  expect_output '^Usage: dapple-info' "$INFO" --help
  expect_output '^dapple-info \(Dapple\) [0-9]' "$INFO" --version
  expect_error 'colour' "$INFO" --colour
  expect_error "unexpected argument 'check'" "$INFO" check
  expect_error 'only one of' "$INFO" --check --options
  expect_error 'from 1 to 3600' "$INFO" --timeout -1
  expect_error 'HOST:QUALIFIER' "$INFO" --ping 127.0.0.1
  expect_error 'up to 64 bits' "$INFO" --resolve 127.0.0.1:18446744073709551616
  expect_error 'lid takes a number' "$INFO" --ping qpn=1,lid=0x10000
  expect_error 'cannot read the registry' "$INFO" --registry . -P dapple
  with_entry lo expect_error 'no Dapple entry named "other"' "$INFO" -P other
  DAPPLE_SHM=maybe expect_error 'shm takes: on, off' "$INFO"
}

checks_a_good_registry() {
  sed "s|libdapple.so.2|\"$LIBRARY\"|" "$TOP/etc/dat.conf" >dat.conf
  print_registry_line ofa "mlx4_0 1" libabsent.so.2 >>dat.conf
  "$INFO" --check --registry dat.conf
  assert_json '[.findings[] | select(.line and .status != "warning") | .status] ==
    [range(8) | "ok"] + ["note"]' "$INFO" --check --registry dat.conf
}

print_faulty_lines() {
  print_registry_line safe lo | sed 's/ nonthreadsafe / threadsafe /'
  print_registry_line typo lo | sed 's/ nonthreadsafe / NonThreadSafe /'
  print_registry_line nowhere lo libabsent.so.2
  print_registry_line gone "mlx4_0 1"
  print_registry_line windows lo | sed 's/$/\r/'
  print_registry_line three lo | sed 's/dapple\.1\.0 "/dapple.1.0.0 "/'
  print_registry_line nondefault lo | sed 's/ default / nondefault /'
  print_registry_line short lo | sed 's/ ""$//'
  print_registry_line open lo | sed 's/""$/"x/'
  print_registry_line foreign lo libm.so.6
  print_registry_line $'# comment\rswallowed' lo
  print_registry_line $'\xef\xbb\xbfmarked' lo
}

explains_each_line() {
  local line=0 cause
  print_faulty_lines >dat.conf
  "$INFO" --check --registry dat.conf >out && fail "--check exited with status 0"
  for cause in 'write nonthreadsafe' '"NonThreadSafe" is not' 'libabsent.so.2: cannot open' \
    "\"mlx4_0\" is not .*\($NO_DEVICE_ERROR\)" 'Unix line endings' '"dapple.1.0.0" is not' 'write default' \
    '7 fields and not 8' 'quote is not closed' 'not a DAT provider' 'carriage return' \
    'byte-order mark'; do
    assert_matches "^  (error|note) +$((++line)) .*$cause" out
  done
  assert_matches 'no Dapple entry opens; .*dapple-register' out
  assert_json '.findings | length > 10' "$INFO" --check --registry dat.conf
}

# The entries that --check reports as ok are those that a program can open.
agrees_with_libdat() {
  {
    print_faulty_lines
    print_registry_line tabs lo | sed 's/ u2.0 /\tu2.0\t/; s/^/  /'
    print_registry_line remark lo | sed 's/$/ # a "remark/'
    print_registry_line tight lo | sed 's/" ""$/"""#remark/'
    print_registry_line prefix lo | sed 's/ default / defaults /; s/ u2.0 / u02. /'
    print_registry_line '"quoted"' 'l\o'
    print_registry_line 'hash#' lo
    print_registry_line unquoted lo | sed 's/"lo" ""$/lo 0/'
    print_registry_line second lo libabsent.so.2
    print_registry_line second lo
    print_registry_line last lo | tr -d '\n'
  } >dat.conf
  # shellcheck disable=SC2046
  DAT_OVERRIDE=dat.conf "$OPEN" $(sed 's/"//g; s/^\xef\xbb\xbf//' dat.conf | awk '{ print $1 }' | uniq) |
    sed -n 's/: DAT_SUCCESS.*//p' >opened
  assert_line_count 9 opened
  { "$INFO" --check --json --registry dat.conf || true; } |
    jq -r '.findings[] | select(.line and .status == "ok") | .subject' | diff opened -
}

survives_a_crashing_registry() {
  { echo '"' && head -c 900000 /dev/zero | tr '\0' '#' && echo && print_registry_line dapple lo; } >dat.conf
  DAT_OVERRIDE=dat.conf "$INFO" --check >out && fail "--check exited with status 0"
  assert_matches 'error +1 .*quote is not closed' out
  assert_matches 'libdat2 crashed' out
  assert_matches 'ok +3 +dapple' out
}

warns_of_late_entry() {
  local i
  for i in {1..8}; do print_registry_line "ofa$i" "mlx4_0 1" libabsent.so.2; done >dat.conf
  print_registry_line dapple lo >>dat.conf
  print_registry_line dapple "lo 0 shm=off" >>dat.conf
  "$INFO" --check --registry dat.conf >out
  assert_matches 'warning +9 .*an MPI may try only the first 8' out
  assert_matches 'warning +10 .*an earlier line with this name hides it' out
  assert_matches 'ok .*shared memory +allowed; it needs no cross-process copy' out
}

resolves_and_pings() {
  local address peer
  start_remote_listener
  for peer in remote:4000 "$address" "${address%,gid=*}"; do
    with_host_identity local /etc/hosts "$REMOTE_ADDRESS remote" assert_json \
      ".peer == {address: \"$address\", ip: \"$REMOTE_ADDRESS\", host: \"remote\"}" "$INFO" --resolve "$peer"
  done
  assert_json '.ping | .data_path == "udp" and .round_trip_min_ns > 0 and .largest_packet > 8000' \
    "$INFO" --ping "$REMOTE_ADDRESS:4000"
  ip link set veth0 mtu 1500
  assert_json '.ping.largest_packet | . > 1000 and . <= 1500' "$INFO" --ping "$address"
  "$INFO" --timeout 1 --ping "$REMOTE_ADDRESS:4001" 2>err && fail "a ping of a qualifier with no listener succeeded"
  assert_matches 'no listener for qualifier 4001' err
}

pings_what_is_printed() {
  local address logged peer qpn lid port
  DAPPLE_LOG=info start_remote_listener
  logged=$(grep -Eo "$REMOTE_ADDRESS (QPN|UDP port) [0-9]+" listener | head -n 1) port=${logged##* }
  IFS=,= read -r _ qpn _ lid _ <<<"$address"
  for peer in "$REMOTE_ADDRESS UDP port $port" "$REMOTE_ADDRESS QPN $port" "$logged, qualifier 4000:" "$REMOTE_ADDRESS, qualifier 4000" \
    "AF_INET6 ::ffff:$REMOTE_ADDRESS QPN $qpn LID $lid" "AF_INET6 :: QPN $qpn LID $lid" \
    "AF_INET $REMOTE_ADDRESS QPN $port" "qpn=$port,gid=$REMOTE_ADDRESS" "qpn=$port,lid=2,gid=$REMOTE_ADDRESS"; do
    assert_json ".ping.address | startswith(\"qpn=$qpn,lid=$lid,\")" "$INFO" --count 1 --ping "$peer"
  done
  assert_json '.ping.answers == 1' "$INFO" --count 1 --ping "$REMOTE_ADDRESS" QPN "$port"
  assert_json ".peer.address == \"$address\"" "$INFO" --resolve "$logged"
  expect_error 'would mean the host 0\.0\.0\.2' "$INFO" --ping "qpn=$port,lid=2"
  expect_error 'would mean the host 0\.0\.0\.2' "$INFO" --ping "LID 0x2 QPN $port"
  expect_error 'nor a whole IP address' "$INFO" --ping 2:4000
  expect_error 'too large for UDP' "$INFO" --ping "$REMOTE_ADDRESS QPN 70000"
}
