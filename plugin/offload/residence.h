// One buffer's way between an accelerator and pinned host memory.
//
// The storage object stays and only its memory goes, so views need not be made again. Copies run on two
// streams of their own, ordered by events: the host never waits.
#pragma once

#include <c10/core/Event.h>

#include <bit>
#include <list>

#include "plugin/offload/pools.h"
#include "plugin/tensor/value.h"

namespace shardwright {

/// Memory whose copy to the host may still be running.
class Departure {
 public:
  Departure(c10::DataPtr memory, c10::Stream user, std::shared_ptr<c10::Event> copied)
      : memory_(std::move(memory)), user_(user), copied_(std::move(copied)) {}
  Departure(const Departure&) = delete;
  Departure& operator=(const Departure&) = delete;
  /// Frees it for the work that its stream is given from now on, which waits for the copy.
  ~Departure();

 private:
  c10::DataPtr memory_;
  c10::Stream user_;
  std::shared_ptr<c10::Event> copied_;
};

class Residence {
 public:
  Residence(Value& root, offload::Pool pool);
  Residence(const Residence&) = delete;
  Residence& operator=(const Residence&) = delete;
  /// In pools.cpp.
  ~Residence();

  void noteView(const ValuePtr& view);
  /// Starts bringing the buffer back, unless it is here.
  void fetch();
  /// The current stream is about to use the buffer. `mayWrite` is for writes that nothing will count.
  void use(bool mayWrite);
  /// Does nothing if anything else holds the buffer, or if it is a sum that awaits other ranks.
  void evict(std::list<Departure>& departures);

  /// What its copy in host memory takes, or would take. PyTorch rounds that up to a power of two.
  size_t pinnedBytes() const { return std::bit_ceil(buffer().storage().nbytes()); }

  const offload::Pool pool;
  /// What has been counted against its pool's room.
  size_t counted = 0;
  /// Its places in the pool's lists.
  std::list<Residence*>::iterator inOrder;
  std::optional<std::list<Residence*>::iterator> inWindow;

 private:
  const Tensor& buffer() const { return root_.unfetched(); }
  bool isHeldAlone();
  void awaitArrival();

  Value& root_;
  std::vector<c10::weak_intrusive_ptr<Value>> views_;
  bool away_ = false;
  Tensor host_;
  /// The record's stamp and count of buffers for which `host_` is right.
  std::optional<std::pair<uint64_t, uint64_t>> onHostAt_;
  /// The stream that used the buffer last.
  c10::Stream user_;
  /// The ends of the latest copy to the host, and of one from it that no stream has waited for.
  std::shared_ptr<c10::Event> left_, arrival_;
};

}  // namespace shardwright
