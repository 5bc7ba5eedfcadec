-- A Wireshark dissector for Dapple over UDP and TCP, as wire.md specifies it.
-- Usage: wireshark -X lua_script:dapple.lua CAPTURE

local WIRE_VERSION = 3

local dapple = Proto("dapple", "Dapple uDAPL")
local malformed = ProtoExpert.new("dapple.malformed", "Malformed Dapple packet",
  expert.group.MALFORMED, expert.severity.ERROR)
local other_version = ProtoExpert.new("dapple.other_version",
  "The wire version is not " .. WIRE_VERSION, expert.group.PROTOCOL, expert.severity.WARN)
dapple.experts = { malformed, other_version }

-- Layouts -----------------------------------------------------------------------------------------

local fields = {}

-- Declares the filter field dapple.NAME, and returns it as an item of a layout. `format` is a
-- display base, a table of value names, "bytes" or "string".
local function declare_field(name, size, format)
  local filter, key = "dapple." .. name, name:match("[^.]*$")
  local label = key:gsub("_", " "):gsub("^%l", string.upper)
  local names = type(format) == "table" and format or nil
  if fields[name] == nil and type(format) == "string" then
    fields[name] = ProtoField[format](filter, label)
  elseif fields[name] == nil then
    local display = not names and format or base.DEC
    fields[name] = ProtoField["uint" .. 8 * size](filter, label, display, names)
  end
  return { field = fields[name], key = key, size = size, is_number = type(format) ~= "string" }
end

-- Each item is { NAME, SIZE, FORMAT }, or a number of bytes to skip.
local function declare_layout(prefix, items)
  local layout = { is_big_endian = items.is_big_endian }
  for index, item in ipairs(items) do
    layout[index] = type(item) == "number" and { size = item }
      or declare_field(prefix .. item[1], item[2], item[3])
  end
  return layout
end

local HEX = base.HEX

local packet_types = {
  [0x00] = "Handshake", [0xd0] = "Data", [0xd1] = "ACK", [0xd2] = "Keep-alive probe",
  [0xd3] = "Keep-alive reply", [0xd4] = "Reset", [0xd5] = "Raw UD", [0xd6] = "Ping",
  [0xd7] = "Ping reply", [0xd8] = "Lookup", [0xd9] = "Lookup reply", [0xda] = "UDP probe",
  [0xdb] = "Route notice", [0xdc] = "Rail list", [0xdd] = "Rail probe",
}
local type_field = declare_field("type", 1, packet_types).field
local payload_field = declare_field("payload", 0, "bytes").field
local payload_size_field = declare_field("payload_size", 4).field
local signature = declare_layout("", { { "signature", 16, "bytes" } })

local cm_opcodes = {
  "REQ", "REP", "Consumer REJ", "Provider REJ", "RTU", "DREQ", "DREP",
  [0x80] = "MRA", [0x81] = "Challenge",
}
local cm_reasons = {
  [0] = "None", "No listener", "Busy", "Wrong target", "No common path", "Unknown connection",
  "Broken", "No route", "Wrong key", "Duplicate address", "MRA requested",
}
local signing_states = { [0] = "No key", "Not signed", "Signed" }
local SIGNED = 2
local cm_common = declare_layout("cm.", {
  is_big_endian = true,
  { "ucm_version", 2 }, { "opcode", 2, cm_opcodes }, { "source_port", 2 }, { "target_port", 2 },
  { "source_qpn", 4 }, { "target_qpn", 4 }, { "private_data_size", 2 }, { "wire_version", 1 },
  { "signing", 1, signing_states }, { "source_id", 4, HEX }, { "target_id", 4, HEX },
  { "reads_in", 1 }, 2, { "retransmissions", 1 }, { "mtu_code", 1 }, { "rank_plus_one", 3 },
  { "source_address", 28, "bytes" }, { "target_address", 28, "bytes" }, { "magic", 4, "string" },
  { "paths", 1, HEX }, { "reason", 1, cm_reasons },
})
local cm_versioned = declare_layout("cm.", {
  is_big_endian = true,
  { "packet_size", 2 }, { "attempt", 4, HEX }, { "pid", 4 }, { "source_session", 4, HEX },
  { "target_session", 4, HEX }, { "path_data", 8, HEX }, { "qualifier", 8 },
  { "host", 16, "string" },
})
local private_data_field = declare_field("cm.private_data", 0, "bytes").field
local cm_cookie = declare_layout("cm.", { is_big_endian = true, { "cookie", 8, HEX } })

local session_signal = declare_layout("", { 4, { "session", 4, HEX } })
local raw_ud_header = declare_layout("ud.", { 1, { "qpn", 3 } })
local ping = declare_layout("ping.", {
  1, { "paths", 1, HEX }, { "size", 2 }, { "token", 4, HEX }, { "wire_version", 1 },
  { "signing", 1, signing_states }, 2,
})
local lookup_request = declare_layout("lookup.", {
  is_big_endian = true, 4, { "token", 4, HEX }, { "qualifier", 8 }, { "uid_plus_one", 4 }, 16,
})
local lookup_reply = declare_layout("lookup.", {
  is_big_endian = true,
  1, { "result", 1, HEX }, { "lid", 2 }, { "token", 4, HEX }, { "qualifier", 8 }, { "qpn", 4 },
  { "gid", 16, "bytes" },
})

local STREAM_HEADER_SIZE = 22
local stream_header = declare_layout("", {
  1, { "flags", 1, HEX }, 2, { "session", 4, HEX }, { "sequence", 4 },
  { "ack", 4 }, { "transmission", 2 }, { "largest_received", 2 }, { "size", 2 },
})
fields.window_kib = ProtoField.uint16("dapple.window_kib", "Window (KiB)", base.DEC, nil, 0x7fff)
fields.overflow = ProtoField.bool("dapple.overflow", "Socket overflowed", 16, nil, 0x8000)
local flag_names = {
  "gaps", "ack_now", "retransmitted", "fragment", "duplicate", "late_original", "size_probe",
  "size_reply",
}
for index, name in ipairs(flag_names) do
  local mask = math.floor(2 ^ (index - 1))
  fields["flags." .. name] = ProtoField.bool("dapple.flags." .. name, name, 8, nil, mask)
end
local bitmap_field = declare_field("ack_bitmap", 0, "bytes").field
local fragment_header = declare_layout("fragment.", { { "offset", 2 }, { "total", 2 } })

-- A record's first byte has its type in the low 4 bits, and 0x10 for an endpoint on an SRQ.
local record_names = { [0] = "Send", "Write", "Request", "Continuation", "Reply", "ACK", "Close" }
local record_type_field = declare_field("record.type", 1, record_names).field
fields["record.srq"] = ProtoField.bool("dapple.record.srq", "On an SRQ", 8, nil, 0x10)
local record_header = declare_layout("record.", {
  1, { "credit", 3 }, { "connection", 4, HEX }, { "executed", 4 },
})
local operations = {
  [0] = "Send", "Send with invalidate", "Write", "Write with immediate",
  [6] = "Read", [7] = "Fetch-and-add", [8] = "Compare-and-swap",
}
local record_bodies = {
  [1] = declare_layout("record.", { { "key", 4, HEX }, { "address", 8, HEX } }),
  [2] = declare_layout("record.", {
    { "key", 4, HEX }, { "address", 8, HEX }, { "operation", 4, operations }, { "length", 4 },
    { "immediate", 4, HEX },
  }),
  [6] = declare_layout("record.", { { "broken", 1 }, { "status", 1 } }),
}
local atomic_operands = declare_layout("record.", { { "operand", 8, HEX }, { "swap", 8, HEX } })
local LAST_RECORD_WITH_PAYLOAD, FIRST_ATOMIC_OPERATION = 4, 7

-- Bulk records control the TCP connection. Their whole first byte is the opcode.
local bulk_names = {
  [0x08] = "TCP extent", [0x18] = "TCP confirm", [0x28] = "TCP request", [0x38] = "TCP offer",
  [0x48] = "TCP reset", [0x58] = "TCP payload", [0x68] = "TCP cancel",
}
local bulk_opcode = declare_layout("bulk.", { { "opcode", 1, bulk_names } })
local BULK_PAYLOAD = 0x58
local bulk_bodies = {
  [0x08] = declare_layout("bulk.", {
    { "kind", 1, { [0] = "Request", "Reply" } }, { "rail", 1 }, { "padding_size", 2 },
    { "connection", 4, HEX }, { "size", 4 },
  }),
  [0x18] = declare_layout("bulk.", { { "offset", 8 } }),
  [0x28] = declare_layout("bulk.", { { "rail", 1 } }),
  [0x38] = declare_layout("bulk.", { { "rail", 1 }, { "token", 16, "bytes" } }),
  [0x48] = declare_layout("bulk.", { { "rail", 1 }, { "failure", 1 }, { "offset", 8 } }),
  [0x58] = declare_layout("bulk.", { { "offset", 8 } }),
  [0x68] = declare_layout("bulk.", { { "error", 1 }, { "offset", 8 }, { "size", 4 } }),
}

local rail_header = declare_layout("rail.", {
  1, { "flags", 1, HEX }, { "round", 2 }, { "receiver_session", 4, HEX },
  { "sender_session", 4, HEX },
})
local RAIL_REPLY = 1
local rail_address = declare_layout("rail.", {
  { "ip", 16, "ipv6" }, { "port", 2 }, { "nic", 1 }, { "prefix_length", 1 },
})

local HELLO_SIZE, HELLO_TUNNEL = 24, 3
local hello_kinds = { "Stream request", "Stream reply", "Tunnel" }
local hello = declare_layout("tcp.", {
  { "hello", 1, hello_kinds }, 3, { "magic", 4, "string" }, { "token", 16, "bytes" },
})
local stream_data_field = declare_field("tcp.data", 0, "bytes").field
local FRAME_HEADER_SIZE = 4
local frame_header = declare_layout("tcp.", { { "frame_size", 2 }, { "segment_size", 2 } })

dapple.fields = fields

-- Reading -----------------------------------------------------------------------------------------

-- Thrown when the capture's snapshot length ends the packet.
local TRUNCATED = {}

local function require_valid(condition, text)
  if not condition then error({ text = text }) end
end

-- A position in `tvb`, and the offset at which the enclosing packet or record ends.
local Reader = {}
Reader.__index = Reader

local function make_reader(tvb, offset, size)
  return setmetatable({ tvb = tvb, offset = offset, limit = offset + size }, Reader)
end

function Reader:get_remaining_size() return self.limit - self.offset end

-- Returns the range of `size` bytes at `distance` from the position.
function Reader:peek(distance, size)
  require_valid(distance + size <= self:get_remaining_size(), "too short")
  if self.offset + distance + size > self.tvb:len() then error(TRUNCATED) end
  return self.tvb(self.offset + distance, size)
end

-- Advances by `size` bytes, and returns a reader for them.
function Reader:split(size)
  require_valid(size <= self:get_remaining_size(), "a size exceeds the packet")
  self.offset = self.offset + size
  return make_reader(self.tvb, self.offset - size, size)
end

-- The remaining bytes, as far as they were captured. Nil if there are none.
function Reader:get_captured_range()
  local size = math.min(self.limit, self.tvb:len()) - self.offset
  return size > 0 and self.tvb(self.offset, size) or nil
end

-- Adds the fields of `layout` to `tree`, and returns those of up to 4 bytes by name.
function Reader:read_layout(layout, tree)
  local values = {}
  for _, item in ipairs(layout) do
    local range = self:peek(0, item.size)
    self.offset = self.offset + item.size
    local is_little_endian = item.is_number and not layout.is_big_endian
    if item.field then tree[is_little_endian and "add_le" or "add"](tree, item.field, range) end
    if item.is_number and item.size <= 4 then
      values[item.key] = is_little_endian and range:le_uint() or range:uint()
    end
  end
  return values
end

function Reader:read_remainder(field, tree)
  local range = self:get_captured_range()
  if range then tree:add(field, range) end
  self.offset = self.limit
end

function Reader:read_payload(tree)
  tree:add(payload_size_field, self:get_remaining_size()):set_generated()
  self:read_remainder(payload_field, tree)
end

-- Packets -----------------------------------------------------------------------------------------

-- Returns the record's name.
local function dissect_record(reader, packet_tree)
  local first = reader:peek(0, 1)
  local record_type = first:uint() % 16
  local name = bulk_names[first:uint()] or record_names[record_type]
  require_valid(name, "unknown record type")
  local tree = packet_tree:add(reader:get_captured_range(), name .. " record")
  local has_payload = first:uint() == BULK_PAYLOAD or record_type <= LAST_RECORD_WITH_PAYLOAD
  if bulk_names[first:uint()] then
    reader:read_layout(bulk_opcode, tree)
    reader:read_layout(bulk_bodies[first:uint()], tree)
  else
    tree:add(record_type_field, first, record_type)
    tree:add(fields["record.srq"], first)
    reader:read_layout(record_header, tree)
    local operation = reader:read_layout(record_bodies[record_type] or {}, tree).operation
    if operation then
      name = operations[operation]
      require_valid(name, "unknown operation")
      if operation >= FIRST_ATOMIC_OPERATION then reader:read_layout(atomic_operands, tree) end
    end
  end
  if has_payload then reader:read_payload(tree) end
  require_valid(reader:get_remaining_size() == 0, "the record is too long")
  return name
end

-- Each of the next functions returns its part of the Info column.

local function dissect_stream_packet(reader, tree, packet_type)
  local flag_range = reader:peek(1, 1)
  local window_range = reader:peek(2, 2)
  local header = reader:read_layout(stream_header, tree)
  tree:add_le(fields.window_kib, window_range)
  tree:add_le(fields.overflow, window_range)
  local flag_tree, flags, words = tree:add(flag_range, "Flag bits"), {}, {}
  for index, name in ipairs(flag_names) do
    flag_tree:add(fields["flags." .. name], flag_range)
    flags[name] = flag_range:bitfield(8 - index, 1) == 1
    if flags[name] then table.insert(words, name) end
  end
  local numbers = string.format("seq=%.0f ack=%.0f ", header.sequence, header.ack)
  if packet_type == 0xd1 then
    reader:read_remainder(flags.size_probe and payload_field or bitmap_field, tree)
  elseif flags.fragment then
    reader:read_layout(fragment_header, tree)
    reader:read_remainder(payload_field, tree)
  end
  while reader:get_remaining_size() >= 2 do
    local size = reader:split(2):peek(0, 2):le_uint()
    if size == 0 then break end -- Padding follows.
    local name = dissect_record(reader:split(size), tree)
    if words[#words] ~= name then table.insert(words, name) end
  end
  return numbers .. table.concat(words, ", ")
end

local function dissect_handshake(reader, tree)
  local message = reader:read_layout(cm_common, tree)
  local name = cm_opcodes[message.opcode]
  if message.wire_version ~= WIRE_VERSION then
    tree:add_proto_expert_info(other_version)
    return name or ""
  end
  require_valid(name and cm_reasons[message.reason], "unknown opcode or reason")
  local process = reader:read_layout(cm_versioned, tree)
  reader:split(message.private_data_size):read_remainder(private_data_field, tree)
  if message.signing == SIGNED then
    reader:read_layout(cm_cookie, tree)
    reader:read_layout(signature, tree)
  end
  require_valid(reader:get_remaining_size() == 0, "the message is too long")
  if message.rank_plus_one ~= 0 then name = name .. " rank=" .. message.rank_plus_one - 1 end
  if process.pid ~= 0 then name = name .. " pid=" .. process.pid end
  return message.reason == 0 and name or name .. " (" .. cm_reasons[message.reason] .. ")"
end

local function dissect_signal(reader, tree)
  return string.format("session=0x%08x", reader:read_layout(session_signal, tree).session)
end

local function dissect_raw_ud(reader, tree)
  local qpn = reader:read_layout(raw_ud_header, tree).qpn
  reader:read_payload(tree)
  return "qpn=" .. qpn
end

local function dissect_ping(reader, tree)
  local size = reader:read_layout(ping, tree).size
  reader:read_layout(signature, tree)
  return "size=" .. size
end

local function dissect_lookup(reader, tree, packet_type)
  local qualifier = reader:peek(8, 8):uint64()
  reader:read_layout(packet_type == 0xd8 and lookup_request or lookup_reply, tree)
  if reader:get_remaining_size() > 0 then reader:read_layout(signature, tree) end
  return "qualifier=" .. tostring(qualifier)
end

local function dissect_rail_packet(reader, tree)
  local header = reader:read_layout(rail_header, tree)
  while reader:get_remaining_size() > 0 do reader:read_layout(rail_address, tree) end
  return (header.flags % 2 == RAIL_REPLY and "reply " or "") .. "round=" .. header.round
end

local function dissect_empty_packet() return "" end

local packet_dissectors = {
  [0x00] = dissect_handshake, [0xd0] = dissect_stream_packet, [0xd1] = dissect_stream_packet,
  [0xd2] = dissect_signal, [0xd3] = dissect_signal, [0xd4] = dissect_signal,
  [0xd5] = dissect_raw_ud, [0xd6] = dissect_ping, [0xd7] = dissect_ping,
  [0xd8] = dissect_lookup, [0xd9] = dissect_lookup,
  [0xda] = dissect_empty_packet, [0xdb] = dissect_empty_packet,
  [0xdc] = dissect_rail_packet, [0xdd] = dissect_rail_packet,
}

local function append_info(pinfo, text)
  if tostring(pinfo.cols.protocol) ~= "Dapple" then
    pinfo.cols.protocol = "Dapple"
    pinfo.cols.info = text
  else
    pinfo.cols.info:append(" | " .. text)
  end
end

-- With GSO or GRO, one captured datagram contains several packets of the reliable stream.
local function dissect_datagram(datagram, pinfo, root)
  local tree, name = root, "Packet"
  local is_ok, failure = pcall(function()
    repeat
      local packet_type = datagram:peek(0, 1):uint()
      local dissect, size = packet_dissectors[packet_type], datagram:get_remaining_size()
      name = packet_types[packet_type] or "Packet"
      if dissect == dissect_stream_packet then size = datagram:peek(20, 2):le_uint() end
      local reader = datagram:split(size)
      tree = root:add(dapple, reader:peek(0, 1), "Dapple " .. name)
      tree:set_len(reader:get_captured_range():len())
      tree:add(type_field, reader:peek(0, 1))
      require_valid(dissect, "unknown packet type")
      append_info(pinfo, name .. " " .. dissect(reader, tree, packet_type))
    until datagram:get_remaining_size() == 0
  end)
  if is_ok then return end
  if type(failure) ~= "table" then error(failure) end
  append_info(pinfo, name .. (failure == TRUNCATED and " [not fully captured]" or " [malformed]"))
  if failure ~= TRUNCATED then
    tree:add_proto_expert_info(malformed, "Malformed Dapple packet: " .. failure.text)
  end
end

-- UDP ---------------------------------------------------------------------------------------------

local function has_text_at(tvb, offset, text)
  return tvb:len() >= offset + #text and tvb:raw(offset, #text) == text
end

-- Dapple has no fixed port, so its datagrams are recognized by their content.
local function is_dapple_datagram(tvb)
  if tvb:len() == 0 then return false end
  local dissect, size = packet_dissectors[tvb(0, 1):uint()], tvb:reported_len()
  if dissect == dissect_empty_packet then return size == 1 end
  if dissect == dissect_handshake then return has_text_at(tvb, 92, "DPL1") end
  if dissect == dissect_signal then return size == 8 and has_text_at(tvb, 1, "\0\0\0") end
  if dissect == dissect_lookup then return size == 36 or size == 52 end
  if dissect == dissect_ping then
    return size >= 28 and has_text_at(tvb, 8, string.char(WIRE_VERSION)) and has_text_at(tvb, 10, "\0\0")
  end
  if dissect ~= dissect_stream_packet or tvb:len() < STREAM_HEADER_SIZE then return false end
  local packet_size = tvb(20, 2):le_uint()
  return packet_size == size or (packet_size >= STREAM_HEADER_SIZE and has_text_at(tvb, packet_size, "\208"))
end

-- TCP ---------------------------------------------------------------------------------------------

local tcp_stream_field = Field.new("tcp.stream")
-- By TCP stream index: the kind of the connection's hello.
local connection_kinds = {}
function dapple.init() connection_kinds = {} end

local function starts_with_hello(tvb)
  return tvb:len() >= HELLO_SIZE and has_text_at(tvb, 1, "\0\0\0DPLT")
end

local function has_whole_frame(reader)
  if reader.offset + FRAME_HEADER_SIZE > reader.tvb:len() then return false end
  return FRAME_HEADER_SIZE + reader:peek(0, 2):le_uint() <= reader:get_remaining_size()
end

local function dissect_tunnel_frames(reader, pinfo, root)
  while has_whole_frame(reader) do
    local tree = root:add(dapple, reader:peek(0, FRAME_HEADER_SIZE), "Dapple tunnel frame")
    local header = reader:read_layout(frame_header, tree)
    local frame = reader:split(header.frame_size)
    if header.frame_size == 0 then
      local controls = { [0] = "UDP probe received", "Echo request", "Echo reply",
        "Echo reply, overloaded" }
      append_info(pinfo, controls[header.segment_size] or "Unknown control frame")
    elseif header.segment_size == 0 or header.segment_size > header.frame_size then
      tree:add_proto_expert_info(malformed, "Malformed Dapple packet: invalid segment size")
      return
    end
    while frame:get_remaining_size() > 0 do
      dissect_datagram(frame:split(math.min(header.segment_size, frame:get_remaining_size())), pinfo, root)
    end
  end
  if reader:get_remaining_size() > 0 then
    pinfo.desegment_offset, pinfo.desegment_len = reader.offset, DESEGMENT_ONE_MORE_SEGMENT
  end
end

local function dissect_tcp(tvb, pinfo, root)
  local stream_index = tcp_stream_field().value
  local reader = make_reader(tvb, 0, tvb:reported_len())
  if starts_with_hello(tvb) then
    local tree = root:add(dapple, tvb(0, HELLO_SIZE), "Dapple TCP hello")
    connection_kinds[stream_index] = reader:read_layout(hello, tree).hello
    append_info(pinfo, "Hello: " .. (hello_kinds[connection_kinds[stream_index]] or "unknown"))
  end
  if connection_kinds[stream_index] == HELLO_TUNNEL then
    dissect_tunnel_frames(reader, pinfo, root)
  elseif reader:get_captured_range() then
    -- Extent records in the datagram stream describe these bytes.
    append_info(pinfo, "Bulk payload, " .. reader:get_remaining_size() .. " bytes")
    local tree = root:add(dapple, reader:get_captured_range(), "Dapple bulk payload")
    reader:read_remainder(stream_data_field, tree)
  end
end

-- Registration ------------------------------------------------------------------------------------

function dapple.dissector(tvb, pinfo, root)
  if pinfo.port_type == 2 then -- PT_TCP
    dissect_tcp(tvb, pinfo, root)
  else
    dissect_datagram(make_reader(tvb, 0, tvb:reported_len()), pinfo, root)
  end
  return tvb:len()
end

for transport, is_dapple in pairs({ udp = is_dapple_datagram, tcp = starts_with_hello }) do
  dapple:register_heuristic(transport, function(tvb, pinfo, root)
    if not is_dapple(tvb) then return false end
    pinfo.conversation = dapple
    dapple.dissector:call(tvb, pinfo, root)
    return true
  end)
  DissectorTable.get(transport .. ".port"):add_for_decode_as(dapple)
end
