// What the collectives of one mesh axis cost and can do. Code that chooses how to communicate reads this.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardwright {

/// Pending gradients are summed in messages of about this size.
constexpr int64_t kBucketBytes = 25 << 20;

struct Transport;

struct Backend {
  /// Its own all-reduce and reduce-scatter beat an exchange and a local sum, in half precision too.
  bool reduces = false;
  /// A call or a kernel costs more than the bytes of a copy or of a little padding. So a block's `F`
  /// parameters travel in one message, as do their gradients, and a message is packed by one kernel.
  bool bundles = false;
  /// Calls run in the order of a stream, and waiting for one never stops the host.
  bool onStreams = false;
  /// It runs on the cores that compute, and so overlaps computation only where some are spare.
  bool sharesCores = false;
  /// The axis's group also carries tensors in host memory, whatever its device.
  bool reachesHosts = false;
  /// A gradient of this size is summed where it lies, since copying it into a bucket would cost more.
  int64_t aloneBytes = kBucketBytes;
  /// How it is called, if not as c10d calls any.
  const Transport* transport = nullptr;

  bool operator==(const Backend&) const = default;

  /// For c10d's backend of that name. The records are in plugin/comm/backends.
  static Backend named(std::string_view name, bool onHost);
};

}  // namespace shardwright
