# Converts a list of libc's system call instructions and one callgrind dump into a row of
# bench/count's table. Variables: label, count, clock_reads, packets. A cost line is an address and
# its count.
function classify(object) {
  if (object ~ /\/libdapple\.so/) return "provider"
  if (object ~ /\/libdat2?\.so/) return "dat"
  if (object ~ /\/libibverbs\.so/) return "verbs"
  if (object ~ /\/libc\.so/) return "libc"
  return object ~ /\/count-workload[^\/]*$/ ? "workload" : "other"
}

# The device model makes system calls of its own, and its packets pass no interface.
function format_rate(total) { return label ~ /^rc/ ? "-" : sprintf("%.3f", total / count) }

NR == FNR { is_system_call[$1] = 1; next }
/^ob=/ { owner = classify($0) }
/^cob=/ { callee = classify($0) }
/^calls=/ {
  getline # The inclusive cost of the call.
  if (callee == "verbs" && owner != "verbs") model_instructions += $2
  callee = ""
  next
}
/^0x/ {
  instructions[owner] += $2
  if (owner == "libc" && $1 in is_system_call) system_calls += $2
}

END {
  # All that the device model executes, in other libraries too, is left out.
  libc = instructions["libc"] + instructions["other"] + instructions["verbs"] - model_instructions
  printf "%s %9.0f %7.0f %7.0f %9s %8.3f %8s\n", label, instructions["provider"] / count,
    instructions["dat"] / count, libc / count, format_rate(system_calls), clock_reads / count,
    format_rate(packets)
}
