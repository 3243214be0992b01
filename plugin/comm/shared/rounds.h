// Collectives as rounds on a board. Data of any size passes through the pages a piece at a time.
#pragma once

#include <c10/core/ScalarType.h>

#include <span>
#include <vector>

#include "plugin/comm/shared/board.h"

namespace shardwright::shared {

using Bytes = std::span<std::byte>;

/// Each call returns once this rank has its result. It throws on all ranks if they make unlike calls.
class Rounds {
 public:
  Rounds(Board& board, Sleeper sleeper) : board_(board), sleeper_(sleeper) {}

  /// Each list has an entry for every rank.
  void allToAll(const std::vector<Bytes>& incoming, const std::vector<Bytes>& outgoing);
  /// `from` may be this rank's own part of `to`.
  void allGather(Bytes to, Bytes from);
  void broadcast(Bytes data, int root);
  /// These two add in the order of the ranks, so all get the same bits.
  void allReduce(Bytes data, c10::ScalarType dtype);
  void reduceScatter(Bytes to, Bytes from, c10::ScalarType dtype);
  /// Fills the other ranks' rows with what each brings, which may differ in length but fits a page.
  void meet(Bytes rows, size_t ownBytes);

 private:
  enum class Kind : uint8_t { AllToAll, AllGather, Broadcast, AllReduce, ReduceScatter, Meeting };
  /// The start of a page. All ranks must agree on `call`.
  struct alignas(kLineBytes) Heading {
    struct Call {
      Kind kind;
      int detail = 0;
      size_t bytes = 0;
      bool operator==(const Call&) const = default;
    } call;
    size_t ownBytes;
  };

  size_t room() const { return board_.pageBytes() - sizeof(Heading); }
  /// The room in a page for each rank.
  size_t share() const { return room() / board_.ranks() / kLineBytes * kLineBytes; }
  std::byte* own() const { return board_.own() + sizeof(Heading); }
  const std::byte* of(int rank) const { return board_.of(rank) + sizeof(Heading); }
  const Heading& headingOf(int rank) const { return *reinterpret_cast<const Heading*>(board_.of(rank)); }
  void swap(const Heading::Call& call, size_t ownBytes = 0);
  /// Adds `mine` and what lies at `offset` in the others' pages.
  void add(std::byte* sum, Bytes mine, size_t offset, c10::ScalarType dtype) const;

  Board& board_;
  Sleeper sleeper_;
};

}  // namespace shardwright::shared
