// What a sharded tensor holds, and how aliases stay in step.
#pragma once

#include "plugin/comm/streams.h"
#include "plugin/comm/subject.h"
#include "plugin/offload/pools.h"
#include "plugin/rules/choose.h"
#include "plugin/rules/registry.h"

namespace shardwright {

class Bucket;
class Residence;
class Value;
struct ParameterState;
using ValuePtr = c10::intrusive_ptr<Value>;

/// A view operator's rule, for one layout of its source.
struct ViewPlan : ViewRule {
  /// Null for a shortcut, which stands for a run of views. It takes strides of its source's piece, and so
  /// needs that piece as it was: under `madeFor`, and with these strides.
  const Entry* entry = nullptr;
  LayoutPtr madeFor;
  at::DimVector madeForStrides;
};
using ViewPlanPtr = std::shared_ptr<const ViewPlan>;

struct CastOrigin;
struct Exposure;
struct HostCopy;

/// At the border of a graph, a view becomes a buffer of its own, without the memory that lies around it. This
/// says how the view lay there: densely from the start, densely from an offset, or with gaps or overlaps.
enum class Excerpt : uint8_t { None, Start, Shifted, Strided };

/// The state that a tensor shares with all its views.
struct Record {
  /// Counts writes. PyTorch's version counter misses those through .data and to inference tensors.
  uint64_t writes = 0;
  /// Counts writes through the plain aliases that sw.local hands out.
  c10::VariableVersion rawWrites{c10::VariableVersion::DISABLED};
  /// Set once the program has the buffer's memory, and so can write to it unseen.
  std::shared_ptr<Exposure> exposure;
  /// The stamp when a copy was last made or used, and whether a view has ever read one.
  std::optional<uint64_t> copiedAt;
  bool hasDetachedViews = false;
  /// Counts the times that the buffer was swapped for one with the same value in another layout.
  uint64_t buffers = 0;

  Weight weight = Weight::Activation;
  /// The user chose the layout, so a write must keep it.
  bool pinned = false;
  Excerpt excerpt = Excerpt::None;
  /// A bit per axis on which an operator has gathered the value.
  uint8_t gathered = 0;
  /// For a parameter: how its gradient is summed, and in which dtype its `F` axes are gathered.
  SumType gradientSumType, gatherType;
  SumType sumType;
  /// For a pending sum whose pieces were all widened from this dtype, in which it may therefore travel.
  SumType widenedFrom;
  std::shared_ptr<ParameterState> parameter;
  /// Set if the buffer goes to the host between its uses.
  std::shared_ptr<Residence> residence;
  /// For a gradient: the bucket that sums it, and whether that sum is on its way.
  std::shared_ptr<Bucket> bucket;
  bool arriving = false;
  /// The program cannot know of the work that filled a swapped buffer, so other streams are made to wait for
  /// it.
  streams::MaybeStream swappedOn, followedBy;
  /// Nor does it know that reading a pending sum may replace it, so that waits for these streams' reads.
  c10::SmallVector<c10::Stream, 1> readers;
  /// A pending sum that a CUDA graph makes anew at each replay.
  bool inGraph = false;
  /// Set for a cast, such as autocast makes at each use.
  std::shared_ptr<const CastOrigin> origin;
  Provenance provenance = Subject::ofResults();
  /// For a parameter: how operators have written to it since the ranks last compared that. It was `fed` if
  /// the values were a plain tensor's, and is `spoiled` if the ranks were found to differ.
  struct Edits {
    uint32_t count = 0, feedings = 0;
    double scalars = 0;
    bool fed = false, spoiled = false;
    /// A sample of the plain tensor from which a split one was last fed.
    Tensor source;
  } edits;

  SumType travelType() const { return sumType ? sumType : widenedFrom; }
  uint32_t rawStamp() const { return rawWrites.enabled() ? rawWrites.current_version() : 0; }
  uint64_t stamp() const { return writes + rawStamp(); }
};

/// A blank tensor has its memory but no values yet: a parameter of a model that was built on the meta device.
/// Its write counter starts at a number that counting never reaches, so any write ends the state.
constexpr uint64_t kBlankStamp = uint64_t{1} << 63;
inline void markBlank(Record& record) { record.writes = kBlankStamp; }
inline bool isBlank(const Record& record) { return record.stamp() == kBlankStamp; }

/// The payload of a sharded tensor; shallow copies (.data, detach, saved variables) share it. A root owns its
/// buffer, whose piece is dense in the order of the global strides. A view keeps its source and its plan, so
/// that it can be made again when the root's buffer is swapped or, if it reads from a copy, is written to.
class Value final : public c10::BackendMeta {
 public:
  Value(Piece piece, at::IntArrayRef strides, int64_t offset);
  /// `copy` is what the plan read, if it reads, and `data` the local view of that or of the source's piece.
  Value(ValuePtr source, ViewPlanPtr plan, size_t output, Tensor copy, Tensor data);
  /// A weak pointer puts off the destructor, and parameters and buckets hold those in cycles.
  void release_resources() override;

  /// Brings a view up to date first, which is a collective if it reads from a copy.
  const Piece& piece() {
    if (root_->record_.arriving) awaitSum();
    if (root_->record_.residence) offload::touch(*root_);
    if (source_ && isStale()) refresh();
    if (streams::severalInUse()) meetStream();
    return piece_;
  }
  /// The piece as it was last made. If it is offloaded, it may have no memory.
  const Tensor& unfetched() const { return piece_.data; }
  /// The layout when the piece was last made. Never communicates.
  const LayoutPtr& lastLayout() const { return piece_.layout; }
  /// The present layout. Never communicates.
  LayoutPtr layout();
  at::IntArrayRef strides() const { return strides_; }
  int64_t offset() const { return offset_; }

  Value& root() { return *root_; }
  Record& record() { return root_->record_; }
  bool isRoot() const { return !source_; }
  /// Whether the piece lies in a copy rather than in the root's buffer.
  bool isDetached() const { return detached_; }
  /// For a view: the plan that made it, or a shortcut once many views have been made of it in turn.
  const ViewPlanPtr& plan() const { return plan_; }
  bool isViewOf(const Value& source) const { return source_.get() == &source; }
  bool isIrregular() const { return plan_ && plan_->irregular; }
  bool isMovable() const;
  /// Whether nothing but this value and its sources could see the root's buffer change.
  bool holdsBufferAlone() const;
  /// Whether piece() would return without a collective.
  bool isReadable() const { return !detached_ || !isStale(); }

  /// Call after writing to the piece: counts the write and carries it from any copy back to the root.
  void written();
  /// Call when the program gets the piece's memory. These three are in exposure.cpp.
  void expose();
  /// Call before the stamp is read to make or reuse a copy. It counts any write that has left no other trace.
  void noticeRawWrites() {
    if (record().exposure) compareMemory();
    record().copiedAt = record().stamp();
  }
  /// Takes its place where a parameter's gathered copy is made anew, which no earlier write concerns.
  void noteFreshGather();

  /// Whether a settled sum may take the place of the pending one. Not across the border of a CUDA graph,
  /// which would go on using the buffer that it knows.
  bool canSettle() {
    return record().inGraph == (streams::severalInUse() && streams::isCapturing(piece_.data.device()));
  }
  /// Call before the buffer is summed where it lies.
  void outwaitReaders();
  /// For a root: swaps in the same value under another layout.
  void swapIn(Piece piece);
  /// What this view would be if its root held `piece`.
  Piece replayedOn(const Piece& piece) const;

  /// See host_copies.h.
  std::shared_ptr<HostCopy> hostCopy;

 private:
  bool isStale() const {
    const Record& shared = root_->record_;
    return seenBuffers_ != shared.buffers || (detached_ && seenStamp_ != shared.stamp());
  }
  ViewPlanPtr planOn(const LayoutPtr& layout) const;
  /// In buckets.cpp.
  void awaitSum();
  void meetStream();
  void notePending();
  void refresh();
  void takeView(Tensor data);
  void compareMemory();
  /// In shortcuts.cpp.
  void shorten();

  Piece piece_;
  at::DimVector strides_;
  int64_t offset_;
  Value* root_;
  Record record_;

  ValuePtr source_;
  ViewPlanPtr plan_;
  size_t output_ = 0;
  /// The number of views from the root to this one.
  int depth_ = 0;
  Tensor copy_;
  bool detached_ = false;
  uint64_t seenBuffers_ = 0, seenStamp_ = 0;
};

/// Whether two aliases take their memory for the same numbers, so that strides lead from one to the other.
inline bool readsAlike(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

/// Runs a view operator's rule. `call` has a ghost of the source as its first argument.
ViewPlanPtr planView(const Entry& entry, const Call& call, LayoutPtr source, bool irregular, LayoutPtr hint);
/// A shortcut for a source that lies otherwise by now. It reads a copy that lies as the source did.
ViewPlanPtr detour(const ViewPlan& shortcut, LayoutPtr source);
/// The part of the source's piece that the plan reads from or views.
Piece narrowedPiece(const ViewRule& plan, const Piece& source);

}  // namespace shardwright
