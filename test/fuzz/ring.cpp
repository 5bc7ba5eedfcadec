// The software engine on a pair of rings whose other end is the input.
#include "channel/soft/shm/session.h"
#include "test/fuzz/mutation.h"
#include "test/sim/endpoint.h"

namespace dapple::fuzz {
namespace {

class RingConsumer final : public sim::EventSink,
                           private Channel::Observer,
                           private shm::Session::Observer {
 public:
  explicit RingConsumer(Input& input) : input_{input} {
    const auto start = reinterpret_cast<uintptr_t>(memory_.data());
    require(regions_.add({start, memory_.size(), &zone_, key, 0, UINT8_MAX}), "the key is free");
    queues_.zone = &zone_;
    queues_.requests = {4, 1};
    queues_.receives = {4, 1};
    queues_.request_events = queues_.receive_events = this;
    slot_.assign(ids.local, {ids.local, ids.local});
    channel_ = session_.open_channel(queues_, *this, ids);
  }
  virtual ~RingConsumer() = default;

  void run() {
    for (int iteration = 0; iteration < 256 && input_.remaining_bytes() != 0 && !ended_;
         ++iteration) {
      run_random_step();
      scheduler_.begin_poll();
      session_.poll();
      scheduler_.run_pending_tasks();
    }
    channel_.reset();
    queues_.flush_requests();
    queues_.flush_receives();
    require(completions_ == posts_, "all work completes once");
  }

 private:
  static constexpr uint32_t key = 7;
  static constexpr soft::ChannelIds ids{UINT32_MAX - 1, 5};

  void run_random_step() {
    switch (input_.ConsumeIntegralInRange(0, 11)) {
      case 0:
        return post(queues_.receives, Op::receive);
      case 1:
        return post(queues_.requests,
                    input_.PickValueInArray({Op::send, Op::write, Op::read, Op::fetch_add}));
      case 2:
        return mutate_bytes(
            input_, Buffer{layout_->rings[1]}.first(
                        std::min(writer_.bytes_written() + 4 * shm::line_size, shm::ring_size)));
      case 3:
        return mutate_bytes(input_, layout_->rings[0]);
      case 4:
        layout_->control[0].consumed = input_.ConsumeIntegral<uint64_t>();
        return;
      case 5:
        if (input_.ConsumeBool()) return channel_->drain();
        return regions_.remove(key);
      case 6:
        return slot_.write({queues_.requests.head() + input_.ConsumeIntegralInRange(0, 4),
                            ids.local + input_.ConsumeIntegral<uint8_t>()});
      default:
        return write_record();
    }
  }

  void post(WorkQueue& queue, Op op) {
    if (queue.full()) return;
    const uint32_t length = op == Op::fetch_add ? 8 : 1 << input_.ConsumeIntegralInRange(0, 16);
    WorkRequest& work = queue.next();
    work = {posts_++, length, 0, op, 0, 1, key, 0, 0, 0};
    work.segments()[0] = {reinterpret_cast<uintptr_t>(std::to_address(memory_.end() - length)),
                          length, key};
    queue.push();
    if (op != Op::receive) channel_->post_request(work);
    if (op == Op::receive && queues_.receive_observer != nullptr) channel_->post_receive(work);
  }

  void write_record() {
    const size_t offset = input_.ConsumeBool() ? 0 : memory_.size() - 256;
    const soft::RemoteAddress target{key, reinterpret_cast<uintptr_t>(&memory_[offset])};
    const auto record =
        forge_record(input_, {{}, 0, ids.local, {queues_.requests.head(), ids.local}}, target);
    writer_.write(record.size(), 0, [&](Buffer buffer) {
      std::ranges::copy(record, buffer.begin());
      return record.size();
    });
  }

  static shm::Mapping map_new_segment() {
    shm::Mapping mapping = shm::map_segment(shm::create_segment());
    require(mapping != nullptr, "a segment can be mapped");
    return mapping;
  }

  void ring_doorbell() override {}
  void on_datagram(Bytes /*datagram*/) override {}
  void on_corrupt() override { ended_ = true; }
  void on_completion(const DAT_EVENT& /*event*/) override { ++completions_; }
  void on_peer_ready() override {}
  void on_drained() override {}
  void on_peer_closed() override { ended_ = true; }
  void on_broken() override { ended_ = true; }

  Input& input_;
  std::vector<std::byte> memory_{64 << 10};
  Zone zone_;
  Regions regions_;
  EndpointQueues queues_{regions_};
  Scheduler scheduler_;
  Counters counters_;
  shm::RingBudget budget_;
  shm::Mapping layout_ = map_new_segment();
  shm::RingWriter writer_{layout_->rings[1].data(), layout_->control[1].consumed};
  shm::AckSlot& slot_ = layout_->control[1].acks[0];
  shm::Session session_{*layout_, 0, *this, budget_, {scheduler_, counters_}};
  std::unique_ptr<Channel> channel_;
  uint64_t posts_ = 0;
  uint64_t completions_ = 0;
  bool ended_ = false;
};

}  // namespace

void fuzz_ring_contents(Input& input) { RingConsumer{input}.run(); }

}  // namespace dapple::fuzz
