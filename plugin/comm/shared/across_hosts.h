// Collectives of ranks on several hosts. A rank shares memory with those of its own host, and sends to the
// ranks that have its place on the others. So each byte of a sum or a gather reaches another host only once.
#pragma once

#include <functional>

#include "plugin/comm/shared/collectives.h"

namespace shardwright::shared {

/// Where a group's ranks are: each run of `each` consecutive ones is on one host.
struct Hosts {
  int rank, ranks, each;
  /// An all-to-all of the whole group over the network.
  std::function<void(const std::vector<Bytes>& incoming, const std::vector<Bytes>& outgoing)> exchange;

  int count() const { return ranks / each; }
  int own() const { return rank / each; }
  int place() const { return rank % each; }
};

/// Sums add within each host, and then in the order of the hosts.
class AcrossHosts final : public Collectives {
 public:
  AcrossHosts(const Hosts& hosts, Collectives& within) : hosts_(hosts), within_(within) {}

  void allToAll(const std::vector<Bytes>& incoming, const std::vector<Bytes>& outgoing) override;
  void allGather(Bytes to, Bytes from) override;
  void broadcast(Bytes data, int root) override;
  void allReduce(Bytes data, c10::ScalarType dtype) override;
  void reduceScatter(Bytes to, Bytes from, c10::ScalarType dtype) override;

 private:
  using ByHost = std::function<Bytes(int host)>;

  /// With the rank at this one's place on each other host.
  void trade(const ByHost& incoming, const ByHost& outgoing) const;
  /// Adds the terms that those ranks and this one have for it.
  void addTraded(Bytes sum, const ByHost& terms, c10::ScalarType dtype) const;

  const Hosts& hosts_;
  Collectives& within_;
};

}  // namespace shardwright::shared
