#include "plugin/comm/shared/across_hosts.h"

#include <algorithm>

#include "plugin/comm/shared/add_up.h"

namespace shardwright::shared {
namespace {

// Up to this size a second trip over the network would cost more than sending all of a sum.
constexpr size_t kOneTripBytes = 16 << 10;

Bytes equalPart(Bytes all, int index, int parts) {
  return all.subspan(all.size() / parts * index, all.size() / parts);
}

}  // namespace

void AcrossHosts::trade(const ByHost& incoming, const ByHost& outgoing) const {
  std::vector<Bytes> in(hosts_.ranks), out(hosts_.ranks);
  for (int host = 0; host < hosts_.count(); ++host) {
    if (host == hosts_.own()) continue;
    in[host * hosts_.each + hosts_.place()] = incoming(host);
    out[host * hosts_.each + hosts_.place()] = outgoing(host);
  }
  hosts_.exchange(in, out);
}

void AcrossHosts::addTraded(Bytes sum, const ByHost& terms, c10::ScalarType dtype) const {
  std::vector<std::byte> arrived(sum.size() * hosts_.count());
  const auto from = [&](int host) {
    return host == hosts_.own() ? terms(host) : equalPart(arrived, host, hosts_.count());
  };
  trade(from, terms);
  std::vector<const std::byte*> all(hosts_.count());
  for (int host = 0; host < hosts_.count(); ++host) all[host] = from(host).data();
  addUp(sum.data(), all, sum.size(), dtype);
}

void AcrossHosts::allToAll(const std::vector<Bytes>& incoming, const std::vector<Bytes>& outgoing) {
  std::vector<Bytes> in = incoming, out = outgoing, nearIn(hosts_.each), nearOut(hosts_.each);
  const int first = hosts_.rank - hosts_.place();
  std::ranges::swap_ranges(nearIn, std::span(in).subspan(first));
  std::ranges::swap_ranges(nearOut, std::span(out).subspan(first));
  within_.allToAll(nearIn, nearOut);
  hosts_.exchange(in, out);
}

void AcrossHosts::allGather(Bytes to, Bytes from) {
  const auto atOwnPlace = [&](int host) {
    return equalPart(to, host * hosts_.each + hosts_.place(), hosts_.ranks);
  };
  trade(atOwnPlace, [&](int /*host*/) { return from; });
  for (int host = 0; host < hosts_.count(); ++host)
    within_.allGather(equalPart(to, host, hosts_.count()), host == hosts_.own() ? from : atOwnPlace(host));
}

void AcrossHosts::broadcast(Bytes data, int root) {
  const bool relays = root % hosts_.each == hosts_.place();
  trade([&](int host) { return relays && host == root / hosts_.each ? data : Bytes(); },
        [&](int /*host*/) { return root == hosts_.rank ? data : Bytes(); });
  within_.broadcast(data, root % hosts_.each);
}

void AcrossHosts::allReduce(Bytes data, c10::ScalarType dtype) {
  // What does not divide among the ranks is sent whole too.
  const size_t left =
      data.size() <= kOneTripBytes ? data.size() : data.size() % (c10::elementSize(dtype) * hosts_.ranks);
  const Bytes even = data.first(data.size() - left), rest = data.last(left);
  if (!even.empty()) {
    std::vector<std::byte> part(even.size() / hosts_.ranks);
    reduceScatter(part, even, dtype);
    allGather(even, part);
    if (rest.empty()) return;
  }
  within_.allReduce(rest, dtype);
  addTraded(rest, [&](int /*host*/) { return rest; }, dtype);
}

void AcrossHosts::reduceScatter(Bytes to, Bytes from, c10::ScalarType dtype) {
  std::vector<std::byte> sums(to.size() * hosts_.count());
  const auto sumFor = [&](int host) { return equalPart(sums, host, hosts_.count()); };
  for (int host = 0; host < hosts_.count(); ++host)
    within_.reduceScatter(sumFor(host), equalPart(from, host, hosts_.count()), dtype);
  addTraded(to, sumFor, dtype);
}

}  // namespace shardwright::shared
