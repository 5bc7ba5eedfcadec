#pragma once

#include <optional>

#include "channel/rc/loopback.h"
#include "link/verbs_link.h"
#include "stack/rc_path.h"

namespace dapple {

/// An IA's resources on an RDMA device: the link, the CQs, the RC data path and the threads for
/// blocking calls. It tracks changes of the port. Every member needs the IA's lock.
class VerbsStack final : private VerbsLink::Observer {
 public:
  /// Is notified when the IA's connections over the device cannot continue.
  class Observer {
   public:
    /// Peers know the IA by an address that is gone. The link may have a new one.
    virtual void on_address_lost() = 0;
    virtual void on_device_lost() = 0;

   protected:
    ~Observer() = default;
  };

  VerbsStack(Port& port, const Options& options, Progress& progress, Counters& counters,
             Observer& observer);
  VerbsStack(const VerbsStack&) = delete;
  VerbsStack& operator=(const VerbsStack&) = delete;
  ~VerbsStack() { calls_.stop(); }
  Result<void> open();

  VerbsLink& link() { return link_; }
  [[nodiscard]] const VerbsLink& link() const { return link_; }
  rc::VerbsResources& resources() { return resources_; }
  rc::Loopback& loopback() { return loopback_; }
  /// Null unless connections may be rc.
  cm::DataPath* rc_path() { return port_.capabilities.rc ? &rc_path_ : nullptr; }
  /// Null unless software channels have to run their atomics on the device.
  AtomicUnit* atomics();

  /// Takes over the domain of a zone that is being freed, and frees it after the objects that use
  /// it.
  void release(const Zone& zone, ProtectionDomain domain) noexcept;

 private:
  void on_device_event(const DeviceEvents::Event& event);
  void on_port_changed();
  void on_link_address_changed(const TransportAddress& before) override;
  void on_link_failed() override;

  Port& port_;
  const Options& options_;
  Progress& progress_;
  Counters& counters_;
  Observer& observer_;
  bool address_lost_ = false;
  bool port_was_up_ = true;
  bool device_lost_ = false;

  // Each member depends on earlier ones, which are destroyed after it.
  BlockingCalls calls_;
  DeviceEvents events_;
  VerbsLink link_;
  rc::VerbsResources resources_;
  rc::Loopback loopback_;
  RcPath rc_path_;
  Timer recheck_port_{Callback::to<&VerbsStack::on_port_changed>(this)};
};

}  // namespace dapple
