// `F` parameters that are gathered in one message, which starts while the bundle before them is in use.
//
// Every decision rests on facts that all ranks share, never on when an object is collected. So a member that
// is gone keeps its slot, and a bundle that has lost all its members is still gathered when its turn comes.
#pragma once

#include "plugin/comm/in_flight.h"
#include "plugin/comm/parcels.h"
#include "plugin/training/parameter_history.h"

namespace shardwright {

/// The dtype in which a parameter of dtype `own` is gathered for one who wants it in another.
at::ScalarType travelTypeOf(Value& root, at::ScalarType own, at::ScalarType wanted);
/// The one axis of several ranks along which the layouts differ, or -1.
int soleAxis(const Layout& from, const Layout& to);
/// A piece under `whole`, as the ranks of that axis share it under `split`.
Parcel parcelOf(const Layout& split, const Layout& whole, int axis, at::ScalarType dtype);

class Bundle : public std::enable_shared_from_this<Bundle> {
 public:
  /// It decides when the gathered copies go, unless the members keep them. A write always drops them.
  enum class Role : uint8_t {
    Single,  ///< After each use.
    Block,   ///< When another block is used, or backward ends.
    Outer,   ///< When backward ends: these are the parameters around the blocks.
  };
  struct Seat {
    Value* root;
    /// The layout of its gathered copy.
    LayoutPtr layout;
  };

  /// Seats these roots in a new bundle. If there are several, soleAxis gives the same axis for all.
  static std::shared_ptr<Bundle> form(const std::vector<Seat>& seats, Role role);
  /// Whether the root's seat in its bundle was made for it as it is now.
  static bool isSeated(const Seat& seat);
  /// Tells bundles in which order they will probably be used, until they learn better.
  static void chain(const std::vector<std::shared_ptr<Bundle>>& bundles);

  /// Ends a model's call: nothing stays on its way, and the order of use is not followed into the next call.
  static void endCall();

  Role role() const { return role_; }
  size_t size() const { return members_.size(); }
  /// How many members expect a gradient.
  size_t trained = 1;

  /// A member's gathered copy, for one who needs no more precision than `dtype` has. It must not be written.
  Tensor whole(size_t seat, at::ScalarType dtype);
  void noteWrite();

 private:
  friend struct ParameterState;

  struct Member {
    c10::weak_intrusive_ptr<Value> root;
    LayoutPtr from, to;
    at::ScalarType own;
    /// The dtype that has served all its uses since the gather began, in which it will travel next.
    SumType needed;
    /// When it was read for the gather.
    std::optional<uint64_t> stamp;
    Tensor whole;
  };
  /// The bundle that was used next, in forward and in backward. It is fetched ahead once it has followed
  /// twice running.
  struct Successor {
    std::shared_ptr<Bundle> bundle;
    bool confirmed = false;
  };
  enum class State : uint8_t { Absent, Travelling, Here };

  Bundle(Role role, at::Device device) : role_(role), device_(device) {}
  ValuePtr rootAt(size_t seat) const;
  static void recallAhead();
  void start(uint64_t era);
  void arrive();
  void drop();
  std::shared_ptr<Bundle> enter();
  void leave();

  Role role_;
  at::Device device_;
  /// -1 for a single member that goes by `transfer`, and is never fetched ahead.
  int axis_ = -1;
  bool kept_ = false, written_ = false;
  std::vector<Member> members_;
  std::vector<Parcel> parcels_;
  size_t living_ = 0;
  std::array<Successor, 2> successors_;

  State state_ = State::Absent;
  /// In which its gather began; see graph_replays.h.
  uint64_t era_ = 0;
  streams::MaybeStream stream_, followedBy_;
  Tensor message_;
  InFlight flight_;
};

}  // namespace shardwright
