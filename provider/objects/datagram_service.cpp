#include "objects/datagram_service.h"

#include "base/log.h"
#include "objects/ep.h"

namespace dapple {

DatagramService::~DatagramService() {
  for (const auto& [id, exchange] : exchanges_) exchange->abandon();
}

Result<void> DatagramService::open() {
  return endpoint_.ia()
      .stack()
      .open_datagrams(endpoint_, *this, qpn_)
      .transform([&](auto&& channel) { channel_ = std::forward<decltype(channel)>(channel); });
}

EndpointQueues& DatagramService::queues() { return endpoint_; }

void DatagramService::begin(cm::Connection& exchange) try {
  exchanges_.emplace(exchange.id(), &exchange);
} catch (const std::bad_alloc&) {
  exchange.abandon();
  post_failure(exchange);
}

void DatagramService::on_established(cm::Connection& exchange, Bytes private_data) {
  endpoint_.record_peer(exchange);
  // An endpoint that a service point or a request has reserved keeps its state, which prevents its
  // being freed.
  if (endpoint_.state() == DAT_EP_STATE_UNCONNECTED) endpoint_.set_state(DAT_EP_STATE_CONNECTED);
  post_event(DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED,
             exchange.active() ? DAT_IB_UD_REMOTE_AH : DAT_IB_UD_PASSIVE_REMOTE_AH, exchange,
             private_data);
}

void DatagramService::on_ended(cm::Connection& exchange, cm::Outcome outcome, Bytes private_data) {
  if (outcome != cm::Outcome::peer_rejected && outcome != cm::Outcome::provider_rejected) {
    return post_failure(exchange);
  }
  post_event(DAT_IB_UD_CONNECTION_REJECT_EVENT, DAT_IB_UD_CONNECT_REJECT, exchange, private_data);
}

void DatagramService::on_broken() {
  log::error("a UD endpoint has failed, most often for a receive that is too small; free it");
  endpoint_.ia().post_async(DAT_ASYNC_ERROR_EP_BROKEN, endpoint_.handle(),
                            DAT_EP_TRANSFER_TO_ERROR);
}

void DatagramService::post_failure(const cm::Connection& exchange) {
  post_event(DAT_IB_UD_CONNECTION_ERROR_EVENT, DAT_IB_UD_CONNECT_ERROR, exchange, {});
}

void DatagramService::post_event(int number, DAT_IB_EXT_TYPE kind, const cm::Connection& exchange,
                                 Bytes private_data) {
  TransportStack& stack = endpoint_.ia().stack();
  exchanges_.erase(exchange.id());
  DAT_IB_EXTENSION_EVENT_DATA data{};
  data.type = kind;
  data.context.as_64 = ++last_context_;
  data.remote_ah.ia_addr = stack.make_ia_address(exchange.peer_address());
  void* stored_data = nullptr;
  try {
    if (number == DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED) {
      const uint64_t handle_index = stack.address_handles().acquire_handle(exchange.peer_address());
      data.remote_ah.ah = reinterpret_cast<ibv_ah*>(memory_at(handle_index));
      data.remote_ah.qpn = exchange.remote_qpn();
    } else {
      data.status = DAT_IB_OP_ERR;
    }
    if (!private_data.empty()) {
      std::vector<std::byte> bytes{private_data.begin(), private_data.end()};
      stored_data = (private_data_[data.context.as_64] = std::move(bytes)).data();
    }
  } catch (const std::bad_alloc&) {
    return post_failure(exchange);
  }
  if (!endpoint_.connect_evd_) return;
  endpoint_.connect_evd_->push(number, [&](DAT_EVENT& event) {
    event.event_data.connect_event_data = {
        endpoint_.handle(), static_cast<DAT_COUNT>(private_data.size()), stored_data};
    set_extension(event, data);
  });
}

Result<void> DatagramService::free_exchange(DAT_CONTEXT context) {
  if (context.as_64 - 1 >= last_context_) return make_argument_error(3);
  private_data_.erase(context.as_64);
  return {};
}

std::optional<uint64_t> DatagramService::find_handle_index(
    const DAT_IB_ADDR_HANDLE* address) const {
  const auto handle_index = address != nullptr ? reinterpret_cast<uintptr_t>(address->ah) : 0;
  if (endpoint_.ia().stack().address_handles().find(handle_index) == nullptr) return std::nullopt;
  return handle_index;
}

Result<void> DatagramService::free_address_handle(const DAT_IB_ADDR_HANDLE* address) {
  const auto handle_index = find_handle_index(address);
  if (!handle_index) return make_argument_error(3);
  endpoint_.ia().stack().address_handles().release(*handle_index);
  return {};
}

}  // namespace dapple
