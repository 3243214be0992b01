#include "plugin/comm/shared/rounds.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>

#include "plugin/comm/shared/add_up.h"

namespace shardwright::shared {
namespace {

// Up to this size every rank adds everything, in one round. Beyond it each adds a slice, in two.
constexpr size_t kSmallSum = 8 << 10;

// Empty where `all` ends before it.
Bytes sliceOf(Bytes all, size_t first, size_t most) {
  first = std::min(first, all.size());
  return all.subspan(first, std::min(most, all.size() - first));
}

// Empty data takes a round too, in which the ranks compare their calls.
bool goesOn(size_t done, Bytes all) { return done == 0 || done < all.size(); }

void copyOut(std::byte* to, Bytes from) {
  if (!from.empty() && to != from.data()) std::memcpy(to, from.data(), from.size());
}

void copyIn(Bytes to, const std::byte* from) {
  if (!to.empty()) std::memcpy(to.data(), from, to.size());
}

}  // namespace

void Rounds::swap(const Heading::Call& call, size_t ownBytes) {
  auto& heading = *reinterpret_cast<Heading*>(board_.own());
  heading.call = call;
  heading.ownBytes = ownBytes;
  board_.swap(sleeper_);
  for (int q = 0; q < board_.ranks(); ++q)
    TORCH_CHECK(headingOf(q).call == call, "member ", q, " of the group came with another call or size");
}

void Rounds::add(std::byte* sum, Bytes mine, size_t offset, c10::ScalarType dtype) const {
  c10::SmallVector<const std::byte*, 16> terms;
  for (int q = 0; q < board_.ranks(); ++q) terms.push_back(q == board_.rank() ? mine.data() : of(q) + offset);
  addUp(sum, {terms.data(), terms.size()}, mine.size(), dtype);
}

// Each share begins with the length of the whole message.
void Rounds::allToAll(const std::vector<Bytes>& incoming, const std::vector<Bytes>& outgoing) {
  const int me = board_.rank(), ranks = board_.ranks();
  const size_t step = share() - kLineBytes;
  size_t longest = 0, done = 0;
  for (int q = 0; q < ranks; ++q) longest = std::max(longest, q == me ? 0 : outgoing[q].size());
  do {
    for (int q = 0; q < ranks; ++q) {
      if (q == me) continue;
      *reinterpret_cast<size_t*>(own() + q * share()) = outgoing[q].size();
      copyOut(own() + q * share() + kLineBytes, sliceOf(outgoing[q], done, step));
    }
    swap({Kind::AllToAll}, longest);
    for (int q = 0; q < ranks; ++q) {
      if (q == me) continue;
      const size_t sent = *reinterpret_cast<const size_t*>(of(q) + me * share());
      TORCH_CHECK(sent == incoming[q].size(), "member ", q, " of the group sent ", sent, " bytes, not ",
                  incoming[q].size());
      copyIn(sliceOf(incoming[q], done, step), of(q) + me * share() + kLineBytes);
      longest = std::max(longest, headingOf(q).ownBytes);
    }
    done += step;
  } while (done < longest);
  TORCH_CHECK(incoming[me].size() == outgoing[me].size(), "a rank must send itself as much as it expects");
  copyOut(incoming[me].data(), outgoing[me]);
}

void Rounds::allGather(Bytes to, Bytes from) {
  for (size_t done = 0; goesOn(done, from); done += room()) {
    const Bytes piece = sliceOf(from, done, room());
    copyOut(own(), piece);
    swap({Kind::AllGather, 0, from.size()});
    for (int q = 0; q < board_.ranks(); ++q) {
      const Bytes place = to.subspan(q * from.size() + done, piece.size());
      q == board_.rank() ? copyOut(place.data(), piece) : copyIn(place, of(q));
    }
  }
}

void Rounds::broadcast(Bytes data, int root) {
  for (size_t done = 0; goesOn(done, data); done += room()) {
    const Bytes piece = sliceOf(data, done, room());
    if (board_.rank() == root) copyOut(own(), piece);
    swap({Kind::Broadcast, root, data.size()});
    if (board_.rank() != root) copyIn(piece, of(root));
  }
}

void Rounds::allReduce(Bytes data, c10::ScalarType dtype) {
  const int me = board_.rank(), ranks = board_.ranks();
  const Heading::Call call{Kind::AllReduce, static_cast<int>(dtype), data.size()};
  const size_t step = share() * ranks;
  for (size_t done = 0; goesOn(done, data); done += step) {
    const Bytes piece = sliceOf(data, done, step);
    if (piece.size() <= kSmallSum) {
      copyOut(own(), piece);
      swap(call);
      add(piece.data(), piece, 0, dtype);
      continue;
    }
    const size_t width = (piece.size() + ranks * kLineBytes - 1) / (ranks * kLineBytes) * kLineBytes;
    const auto slice = [&](int q) { return sliceOf(piece, q * width, width); };
    std::byte* const terms = own();
    for (int q = 0; q < ranks; ++q)
      if (q != me) copyOut(terms + q * width, slice(q));
    swap(call);
    add(slice(me).data(), slice(me), me * width, dtype);
    // A sum takes the place of its terms. This core has just read those lines, so writing them is cheap.
    for (int q = 0; q < ranks; ++q)
      if (q != me) copyOut(of(q) + me * width, slice(me));
    swap(call);
    for (int q = 0; q < ranks; ++q)
      if (q != me) copyIn(slice(q), terms + q * width);
  }
}

void Rounds::reduceScatter(Bytes to, Bytes from, c10::ScalarType dtype) {
  const int me = board_.rank();
  for (size_t done = 0; goesOn(done, to); done += share()) {
    const Bytes piece = sliceOf(to, done, share());
    const auto termFor = [&](int q) { return from.subspan(q * to.size() + done, piece.size()); };
    for (int q = 0; q < board_.ranks(); ++q)
      if (q != me) copyOut(own() + q * share(), termFor(q));
    swap({Kind::ReduceScatter, static_cast<int>(dtype), to.size()});
    add(piece.data(), termFor(me), me * share(), dtype);
  }
}

void Rounds::meet(Bytes rows, size_t ownBytes) {
  const size_t width = rows.size() / board_.ranks();
  TORCH_CHECK(ownBytes <= std::min(width, room()), "a meeting's note is too long");
  copyOut(own(), rows.subspan(board_.rank() * width, ownBytes));
  swap({Kind::Meeting}, ownBytes);
  for (int q = 0; q < board_.ranks(); ++q)
    if (q != board_.rank()) copyIn(rows.subspan(q * width, std::min(width, headingOf(q).ownBytes)), of(q));
}

}  // namespace shardwright::shared
