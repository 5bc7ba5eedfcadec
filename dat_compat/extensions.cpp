// The IB extensions and Dapple's own, whose arguments come as a va_list.
#include <cstdarg>

#include "dat_compat/fast_paths.h"
#include "dat_compat/include/dapple.h"
#include "diagnostics/dat_counters.h"
#include "diagnostics/probe.h"
#include "objects/ep.h"

namespace dapple::abi {
namespace {

static_assert(DAPPLE_WATERMARK_EVENT == watermark_event);

/// Takes the arguments in order. A braced list is evaluated from left to right.
class Arguments {
 public:
  explicit Arguments(va_list args) { va_copy(args_, args); }
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments() { va_end(args_); }

  template <class... Types>
  std::tuple<Types...> take() {
    return {next<Types>()...};
  }

 private:
  template <class T>
  T next() {
    return va_arg(args_, T);  // NOLINT(clang-analyzer-valist.Uninitialized)
  }
  va_list args_;
};

using Local = const DAT_LMR_TRIPLET*;
using Remote = const DAT_RMR_TRIPLET*;

DAT_RETURN post_write_immediate(DAT_HANDLE handle, Arguments& args) {
  const auto [count, local, cookie, remote, data, flags] =
      args.take<DAT_COUNT, Local, DAT_DTO_COOKIE, Remote, uint32_t, uint32_t>();
  const Post arguments{count, local, cookie, flags, remote, data};
  return post_request_fast<Op::write_immediate, &Ep::post_write_immediate>(handle, &arguments);
}

DAT_RETURN post_extended(Ep& ep, DAT_EXTENDED_OP op, Arguments& args) {
  if (op == DAT_IB_UD_SEND_OP) {
    const auto [count, local, to, cookie, flags] =
        args.take<DAT_COUNT, Local, const DAT_IB_ADDR_HANDLE*, DAT_DTO_COOKIE, uint32_t>();
    return ep.post_datagram({count, local, cookie, flags}, to);
  }
  const bool swaps = op == DAT_IB_CMP_AND_SWAP_OP;
  const auto [operand] = args.take<uint64_t>();
  const uint64_t swap = swaps ? std::get<0>(args.take<uint64_t>()) : 0;
  const auto [local, cookie, remote, flags] = args.take<Local, DAT_DTO_COOKIE, Remote, uint32_t>();
  return ep.post_atomic(swaps ? Op::compare_swap : Op::fetch_add, {1, local, cookie, flags}, remote,
                        operand, swap);
}

DAT_RETURN run_counter_operation(DAT_HANDLE handle, DAT_EXTENDED_OP op, Arguments& args) {
  const auto run = [&](std::span<uint64_t> counters) {
    if (op == DAT_IB_PRINT_COUNTERS_OP) {
      const auto [which, reset] = args.take<int, int>();
      return print_counters(counters, which, reset != 0);
    }
    const auto [which, out, reset] = args.take<int, DAT_UINT64*, int>();
    return query_counters(counters, which, out, reset != 0);
  };
  if (Access::get_type(handle) == Ep::type)
    return call_locked<Ep>(handle, [&](Ep& ep, LockGuard&) { return run(ep.counters); });
  if (Access::get_type(handle) == Evd::type)
    return call_locked<Evd>(handle,
                            [&](Evd& evd, LockGuard&) { return run(evd.update_counters()); });
  return call_locked<Ia>(handle, [&](Ia& ia, LockGuard&) { return run(ia.stack().counters().ia); });
}

Result<void> open_for_query(const char* name, Arguments& args) {
  const auto [out, ia_mask, ia_attributes, provider_mask, provider_attributes] =
      args.take<DAT_IA_HANDLE*, DAT_IA_ATTR_MASK, DAT_IA_ATTR*, DAT_PROVIDER_ATTR_MASK,
                DAT_PROVIDER_ATTR*>();
  if (out == nullptr) return make_argument_error(4);
  const auto ia = open_ia(name, /*thread_safe=*/false, 0, nullptr);
  if (!ia) return forward_error(ia);
  const DAT_RETURN code = control<Ia, &Ia::query>(*ia, nullptr, ia_mask, ia_attributes,
                                                  provider_mask, provider_attributes);
  if (code != DAT_SUCCESS) {
    close_ia(*ia, DAT_CLOSE_ABRUPT_FLAG);
    return std::unexpected{Error{code, {}}};
  }
  *out = *ia;
  return {};
}

Result<void> list_counters(Ia& ia, Arguments& args) {
  const auto [out, capacity, count] = args.take<DAPPLE_COUNTER*, int, int*>();
  if (capacity < 0 || (capacity > 0 && out == nullptr)) return make_argument_error(3);
  if (count == nullptr) return make_argument_error(5);
  *count = counter_fields.size();
  const Counters& counters = ia.update_counters();
  for (int i = 0; i < std::min(capacity, *count); ++i) {
    out[i] = {counter_fields[i].name, counters.*counter_fields[i].value};
  }
  return {};
}

Result<void> run_ia_operation(Ia& ia, LockGuard& guard, DAT_EXTENDED_OP op, Arguments& args) {
  if (op == DAPPLE_OP_COUNTERS) return list_counters(ia, args);
  if (op == DAT_IB_START_COUNTERS_OP || op == DAT_IB_STOP_COUNTERS_OP) {
    // Counting is always on.
    const auto [kind] = args.take<unsigned>();
    return kind <= DCNT_IA_DIAG ? Result<void>{} : make_argument_error(3);
  }
  // An IA from OPEN_QUERY has no link.
  if (!ia.stack().is_open()) return fail(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA);
  const auto [address] = args.take<const sockaddr*>();
  if (address == nullptr) return make_argument_error(3);
  if (op == DAPPLE_OP_RESOLVE) {
    const auto [qualifier, timeout, out] = args.take<DAT_CONN_QUAL, DAT_TIMEOUT, sockaddr_in6*>();
    if (out == nullptr) return make_argument_error(6);
    return resolve_peer(ia, guard, address, qualifier, timeout)
        .transform([out = out](const sockaddr_in6& found) { *out = found; });
  }
  const auto [timeout, out] = args.take<DAT_TIMEOUT, DAPPLE_PING*>();
  if (out == nullptr) return make_argument_error(5);
  return ping_peer(ia, guard, address, timeout).transform([out = out](const PingResult& result) {
    *out = {static_cast<DAT_UINT64>(result.round_trip / 1ns), result.max_packet_size, {}};
    std::string_view{result.data_path}.copy(out->data_path, sizeof out->data_path - 1);
  });
}

[[gnu::noinline]] DAT_RETURN run_operation(DAT_HANDLE handle, DAT_EXTENDED_OP op, Arguments& args) {
  if (op >= DAT_IB_FETCH_AND_ADD_OP && op <= DAT_IB_UD_SEND_OP) {
    return call_locked<Ep>(handle, [&](Ep& ep, LockGuard&) { return post_extended(ep, op, args); });
  }
  const CancelDisableGuard no_cancel;
  switch (op) {
    case DAT_IB_QUERY_COUNTERS_OP:
    case DAT_IB_PRINT_COUNTERS_OP:
      return run_counter_operation(handle, op, args);
    case DAT_IB_UD_CM_FREE_OP:
      return control<Ep, &Ep::free_exchange>(handle, std::get<0>(args.take<DAT_CONTEXT>()));
    case DAT_IB_UD_AH_FREE_OP:
      return control<Ep, &Ep::free_address_handle>(
          handle, std::get<0>(args.take<const DAT_IB_ADDR_HANDLE*>()));
    case DAT_IB_OPEN_QUERY_OP:
      return catch_exceptions(
          [&] { return open_for_query(static_cast<const char*>(handle), args); });
    case DAT_IB_CLOSE_QUERY_OP:
      return close_ia(handle, DAT_CLOSE_ABRUPT_FLAG);
    case DAT_IB_START_COUNTERS_OP:
    case DAT_IB_STOP_COUNTERS_OP:
    case DAPPLE_OP_COUNTERS:
    case DAPPLE_OP_PING:
    case DAPPLE_OP_RESOLVE:
      return call_locked<Ia>(
          handle, [&](Ia& ia, LockGuard& guard) { return run_ia_operation(ia, guard, op, args); });
    default:
      return dat_error(DAT_NOT_IMPLEMENTED);
  }
}

}  // namespace

DAT_RETURN extension(DAT_HANDLE handle, DAT_EXTENDED_OP op, va_list list) {
  Arguments args{list};
  return op == DAT_IB_RDMA_WRITE_IMMED_OP ? post_write_immediate(handle, args)
                                          : run_operation(handle, op, args);
}

}  // namespace dapple::abi
