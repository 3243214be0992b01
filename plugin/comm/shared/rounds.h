// Collectives as rounds on a board. Data of any size passes through the pages a piece at a time.
#pragma once

#include "plugin/comm/shared/board.h"
#include "plugin/comm/shared/collectives.h"

namespace shardwright::shared {

/// Each call throws on all ranks if they make unlike calls. Sums add in the order of the ranks.
class Rounds final : public Collectives {
 public:
  Rounds(Board& board, Sleeper sleeper) : board_(board), sleeper_(sleeper) {}

  void allToAll(const std::vector<Bytes>& incoming, const std::vector<Bytes>& outgoing) override;
  void allGather(Bytes to, Bytes from) override;
  void broadcast(Bytes data, int root) override;
  void allReduce(Bytes data, c10::ScalarType dtype) override;
  void reduceScatter(Bytes to, Bytes from, c10::ScalarType dtype) override;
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
  std::byte* of(int rank) const { return board_.of(rank) + sizeof(Heading); }
  const Heading& headingOf(int rank) const { return *reinterpret_cast<const Heading*>(board_.of(rank)); }
  void swap(const Heading::Call& call, size_t ownBytes = 0);
  /// Adds `mine` and what lies at `offset` in the others' pages.
  void add(std::byte* sum, Bytes mine, size_t offset, c10::ScalarType dtype) const;

  Board& board_;
  Sleeper sleeper_;
};

}  // namespace shardwright::shared
