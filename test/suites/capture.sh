# shellcheck shell=bash
# The Wireshark dissector, on captures of real traffic.
export targets="libdapple.la tools/dapple-info test/system/streamer"
export packages="tshark"

# shellcheck source=test/lib/jobs.sh
source "$TOP/test/lib/jobs.sh"
# shellcheck source=test/networks/rails.sh
source "$TOP/test/networks/rails.sh"

host() {
  local test
  for test in decodes_a_job decodes_every_operation decodes_bulk_data decodes_a_tunnel \
    decodes_rails; do
    spawn check "${test//_/ }" in_job_namespaces "$test"
  done
}

# decode_capture FILE TSHARK_FLAG...: as docs/troubleshooting.md says to.
decode_capture() {
  tshark -X "lua_script:$TOP/docs/dapple.lua" -o udp.try_heuristic_first:TRUE \
    -o tcp.try_heuristic_first:TRUE -r "$@" 2> >(grep -v '^Running as user' >&2)
}

# capture_end_marker ADDRESS: succeeds once dumpcap has written all earlier packets.
capture_end_marker() {
  echo END-OF-CAPTURE >"/dev/udp/$1/9"
  grep -qas END-OF-CAPTURE raw.pcapng
}

# Payloads in hexadecimal would take most of jq's time.
remove_payloads() { perl -pe 's/"[0-9a-f:]{60,}+"/""/g'; }

# [FILTER=PCAP_FILTER] capture_packets INTERFACE COMMAND...: writes its packets to raw.pcapng, and
# their fields to `packets`, as JSON. Fails unless each is decoded as a valid Dapple packet.
capture_packets() {
  dumpcap -q -B 32 -i "$1" -w raw.pcapng -f "${FILTER:-udp or tcp}" 2>dumpcap.log &
  local dumpcap=$! address=$REMOTE_ADDRESS
  [[ $1 != lo ]] || address=$LOCAL_ADDRESS
  wait_until test -s raw.pcapng
  "${@:2}"
  wait_until capture_end_marker "$address"
  kill "$dumpcap"
  decode_capture raw.pcapng -Y '(udp && udp.dstport != 9) || (tcp.len > 0 && !tcp.analysis.flags)' \
    -T ek -J 'frame tcp dapple _ws.malformed _ws.lua.error' | remove_payloads |
    jq -c '.layers // empty' >packets
  jq -r 'select((tostring | test("malformed|lua.error|other_version")) or
    (.dapple == null and (.tcp | tostring | test("segment_data") | not))) |
    "frame \(.frame.frame_frame_number): \(del(.frame, .tcp) | tostring | .[:300])"' packets >invalid
  assert_line_count 0 invalid
}

# assert_packets JQ_FILTER: in the filter, field("cm.pid") is the array of all values of that field.
assert_packets() {
  jq -es 'def field($name): [.. | .["dapple_dapple_" + ($name | gsub("\\."; "_"))]? // empty] |
    flatten | map(tonumber? // .); '"$1" packets >/dev/null ||
    fail "the decoded packets do not satisfy: $1"
}

# The bytes of all records and TCP extents, without retransmissions.
assert_payload_size() {
  assert_packets "[.[] | [.dapple] | flatten[] | select(.dapple_dapple_type == \"208\")] |
    unique_by([.dapple_dapple_session, .dapple_dapple_sequence]) |
    (field(\"payload_size\") + field(\"bulk.size\") | add) == $1"
}

run_keyed_job_and_ping() {
  (umask 077 && head -c 32 /dev/urandom >key)
  DAPPLE_KEY_FILE=$PWD/key run_job --messages 16 --size 3000
  # shellcheck disable=SC2034
  local address
  start_remote_listener
  "$INFO" --count 1 --ping "$REMOTE_ADDRESS:4000"
}

# Ranks 2 and 3 send through the captured interface, in GSO batches.
decodes_a_job() {
  in_remote_netns ethtool -K veth0 gso on tx-udp-segmentation on >/dev/null
  capture_packets veth0 run_keyed_job_and_ping
  assert_packets 'any(.dapple | type == "array")'
  local version
  version=$(grep -Po 'describes wire version \K[0-9]+' "$TOP/docs/wire.md")
  assert_packets "field(\"cm.wire_version\") + field(\"ping.wire_version\") | unique == [$version]"
  assert_packets '[0, 208, 209, 214, 215, 216, 217] - field("type") == []'
  assert_packets '[1, 2, 129] - field("cm.opcode") == [] and (field("cm.cookie") + field("signature")) != []'
  assert_packets '[1, 3, 4] - field("cm.rank_plus_one") == [] and (field("lookup.qualifier") | unique) == [4000]'
  assert_payload_size $((2 * 16 * 3000))

  # A snapshot length does not make packets malformed, and corruption does.
  editcap -s 100 raw.pcapng snapped.pcapng
  decode_capture snapped.pcapng >summary
  assert_matches 'Data .*not fully captured' summary
  if grep -i 'malformed\|Lua Error' summary; then fail "a snapshot length gives errors"; fi
  editcap -E 0.05 --seed 1 -o 42 raw.pcapng corrupted.pcapng
  decode_capture corrupted.pcapng -V >details
  assert_matches 'Malformed Dapple packet' details
  if grep 'Lua Error' details; then fail "the dissector has failed on a corrupted packet"; fi
}

# The filter drops the 20,000 full packets of the large transfers.
decodes_every_operation() {
  FILTER='udp and less 1300' capture_packets lo run_self_test
  assert_packets '[0, 1, 2, 3, 4, 5, 6] - field("record.type") == []'
  assert_packets '[6, 7, 8] - field("record.operation") == [] and field("ud.qpn") != []'
}

run_self_test() { DAPPLE_MTU=1500 "$INFO" --self-test --entry dapple; }

decodes_bulk_data() {
  capture_packets veth0 run_job --messages 16 --size 40000 --receiver-pause 100
  assert_packets '(field("tcp.hello") | unique) == [1, 2] and
    (field("tcp.token") | unique) == (field("bulk.token") | unique)'
  assert_packets 'field("bulk.size") != []'
  assert_payload_size $((2 * 16 * 40000))
}

decodes_rails() {
  with_two_links two with_entry auto capture_packets veth0 \
    run_job --messages 16 --size 40000 --receiver-pause 100
  assert_packets '[220, 221] - field("type") == [] and (field("rail.nic") | unique) == [0, 1]'
  assert_packets '(field("bulk.rail") | unique) == [0, 1]'
}

decodes_a_tunnel() {
  DAPPLE_LINK=tcp capture_packets veth0 run_job --messages 16 --size 3000
  assert_packets '(field("tcp.hello") | unique) == [3] and [1, 2] - field("cm.opcode") == []'
  assert_payload_size $((2 * 16 * 3000))
}
