// Passes a DAT call to the provider that owns its first argument. Nothing here takes a lock or has
// a destructor, so an optimised entry point is one comparison and a jump, and a wait can be
// cancelled through it.
#pragma once

#include <boost/callable_traits/args.hpp>
#include <boost/preprocessor/repetition/enum.hpp>
#include <boost/preprocessor/repetition/enum_params.hpp>
#include <cstdint>
#include <tuple>

#include "base/error.h"
#include "dat_compat/functions.h"
#include "dat_compat/include/dapple.h"

namespace dapple::forward {

/// A consumer's IA handle is an integer below this. No object has such a low address.
inline constexpr uintptr_t min_object_address = 0x10000;

inline bool is_object(DAT_HANDLE handle) {
  return reinterpret_cast<uintptr_t>(handle) >= min_object_address;
}

/// The subtype that reports a bad handle of each type in the list of functions.
namespace invalid {
inline constexpr DAT_RETURN_SUBTYPE IA = DAT_INVALID_HANDLE_IA, ANY = DAT_INVALID_HANDLE1,
                                    CNO = DAT_INVALID_HANDLE_CNO, CR = DAT_INVALID_HANDLE_CR,
                                    EVD = DAT_NO_SUBTYPE, EP = DAT_INVALID_HANDLE_EP,
                                    PSP = DAT_INVALID_HANDLE_PSP, RSP = DAT_INVALID_HANDLE_RSP,
                                    CSP = DAT_INVALID_HANDLE_CSP, PZ = DAT_INVALID_HANDLE_PZ,
                                    LMR = DAT_INVALID_HANDLE_LMR, RMR = DAT_INVALID_HANDLE_RMR,
                                    SRQ = DAT_INVALID_HANDLE_SRQ;
}  // namespace invalid

/// `Call<...>::to` has the type of the provider's function in `Slot`.
template <auto Slot, DAT_RETURN_SUBTYPE subtype, class = decltype(Slot)>
struct Call;

template <auto Slot, DAT_RETURN_SUBTYPE subtype, class First, class... Args>
struct Call<Slot, subtype, DAT_RETURN (*DAT_PROVIDER::*)(First, Args...)> {
  [[gnu::always_inline]] static DAT_RETURN to(DAT_HANDLE handle, Args... args) {
    if constexpr (subtype == invalid::IA) handle = dapple_provider_ia(handle);
    if constexpr (subtype == invalid::ANY) {
      if (!is_object(handle)) handle = dapple_provider_ia(handle);
    }
    if (!is_object(handle)) [[unlikely]] {
      return dat_error(DAT_INVALID_HANDLE, subtype);
    }
    return (DAT_HANDLE_TO_PROVIDER(handle)->*Slot)(static_cast<First>(handle), args...);
  }
};

// Each function of the list, as in forward::ep_post_send(ep, ...).
#define DAPPLE_FORWARDER(name, arity, first, dat2, dat1) \
  inline constexpr auto name = &Call<&DAT_PROVIDER::name##_func, invalid::first>::to;
DAPPLE_DAT_FUNCTIONS(DAPPLE_FORWARDER)
#undef DAPPLE_FORWARDER

// The list has each slot of the table, with the right number of arguments.
#define DAPPLE_COUNT(name, arity, first, dat2, dat1)                                          \
  , std::tuple_size_v<boost::callable_traits::args_t<decltype(DAT_PROVIDER::name##_func)>> == \
        (arity)
static_assert([](auto, auto... right) {
  return (right && ...) && sizeof...(right) * sizeof(void*) ==
                               sizeof(DAT_PROVIDER) - offsetof(DAT_PROVIDER, ia_open_func);
}(0 DAPPLE_DAT_FUNCTIONS(DAPPLE_COUNT)));
#undef DAPPLE_COUNT

}  // namespace dapple::forward

#define DAPPLE_PARAMETER(unused, index, function) \
  std::tuple_element_t<index, boost::callable_traits::args_t<decltype(function)>> argument##index

/// The parameters of dat_NAME as <dat2/udat.h> declares them, and the same as arguments.
#define DAPPLE_PARAMETERS(name, arity) BOOST_PP_ENUM(arity, DAPPLE_PARAMETER, dat_##name)
#define DAPPLE_ARGUMENTS(arity) BOOST_PP_ENUM_PARAMS(arity, argument)
