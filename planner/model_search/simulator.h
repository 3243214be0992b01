// Plays a step through under given placements, as eager dispatch would, and adds up what it costs.
#pragma once

#include <bit>

#include "planner/model_search/operators.h"
#include "planner/model_search/structure.h"
#include "planner/model_search/timeline.h"

namespace shardwright::model_search {

/// What the search decides for one family of parameters.
struct Decision {
  /// Split as the operand that it meets is, or else whole.
  static constexpr int8_t kFollow = -1;
  static constexpr int8_t kWhole = -2;
  /// Follow, or else take the first column option. A run replaces this by what came of it.
  static constexpr int8_t kPair = -3;

  /// Per axis: one of the above, or the number of a SplitOption.
  std::array<int8_t, Mesh::kMaxAxes> split{-1, -1, -1, -1, -1, -1, -1, -1};
  /// A bit per axis that is `F0` if it would be whole.
  uint8_t stored = 0;
  bool keepGathered = false;
  bool operator==(const Decision&) const = default;
};

struct Candidate {
  std::vector<LayoutPtr> inputs;
  std::vector<Decision> families;
  bool operator==(const Candidate&) const = default;
};

class Simulator {
 public:
  /// All three must outlive it. `mesh` comes from planningMesh.
  Simulator(const Structure& structure, const Mesh& mesh, const Machine& machine);

  const StepCost& run(Candidate& candidate);
  /// The same, with the traffic of the rank that receives the most. Of more than eight ranks, the first, the
  /// last and two between are tried.
  StepCost runOnBusiestRank(Candidate& candidate);
  /// In the latest run.
  const LayoutPtr& layoutOfFamily(int family) const { return familyLayouts_[family]; }
  /// How many events all runs have played.
  int64_t work() const { return work_; }

 private:
  // The caches are keyed by 64 bits of hash alone. A collision would cost a wrong price, never a wrong
  // result.
  struct Digest {
    uint64_t value = 0x243F6A8885A308D3U;
    Digest& operator<<(uint64_t word) {
      value = (std::rotl(value, 23) ^ word) * 0x9E3779B97F4A7C15U;
      value ^= value >> 29;
      return *this;
    }
    Digest& operator<<(const Layout* layout) { return *this << std::bit_cast<uint64_t>(layout); }
  };

  /// The layouts between what an operand has and what is wanted of it; see plugin/layout/reading.h.
  struct Way {
    AxisSet settles = 0, gathers = 0;
    const Layout *settled = nullptr, *gathered = nullptr, *unstored = nullptr;
  };
  /// `layout` is per tensor, and the rest per root. Layouts live as long as the caches below.
  struct State {
    const Layout* layout = nullptr;
    const Layout* remembered = nullptr;
    double bytes = 0;
    /// For a cast, the root that was cast.
    int source = -1;
    SumType widenedFrom;
    AxisSet settled = 0, gathered = 0;
    bool detached = false, kept = false;
  };

  const Layout* keep(const LayoutPtr& layout);
  const Layout* layoutOf(int tensor);
  double bytesOf(const Layout* layout, int tensor);
  const Way& wayOf(const Layout* now, const Layout* wanted);
  /// Along the axis `bundled`, the tensor travels as a parcel in its bundle's message, padding included.
  const Price& move(const Layout* from, const Layout* to, int tensor, int bundled = -1);
  const Outcome& outcomeOf(const Event& event);
  LayoutPtr decide(int family, Decision& decision);
  void place(int parameter);
  /// Returns the bytes that the moved operand takes while its operator runs.
  double read(int tensor, const DryRun::Read& asked, const Event& event);
  double gatherParameter(int tensor, const Layout* now, const Layout* gathered, const Event& event);
  void gatherShared(int tensor, const Way& way, const Event& event);
  void call(const Event& event);
  void conform(const Event& event);
  void countParameters();
  PassCost& passOf(const Event& event);

  const Structure& structure_;
  const Trace& trace_;
  const Mesh& mesh_;
  const Machine& machine_;
  int lastBlock_ = -1;
  bool trains_ = false;

  std::unordered_map<const Layout*, LayoutPtr> layouts_;
  std::unordered_map<uint64_t, const Layout*> settled_, decided_;
  std::unordered_map<const Layout*, double> sizes_;
  std::unordered_map<uint64_t, Way> ways_;
  std::unordered_map<uint64_t, Price> moves_;
  std::unordered_map<uint64_t, Outcome> outcomes_;
  std::vector<State> start_;

  Candidate* candidate_ = nullptr;
  std::vector<State> states_;
  std::vector<LayoutPtr> familyLayouts_;
  /// Dispatch keeps its latest gather for the next operator that needs it.
  std::pair<int, AxisSet> latestGather_{-1, 0};
  double latestBytes_ = 0;
  StepCost cost_;
  int64_t work_ = 0;
};

}  // namespace shardwright::model_search
