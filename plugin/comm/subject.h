// What a collective is for. Two sums of one size differ in this, so that ranks can tell whether they are
// about to take part in the same one; see lockstep.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

namespace shardwright {

struct Mesh;
struct Uncompared;

/// The number of a tensor that the program has sharded. One rank alone may make a tensor just for its piece,
/// so the number is given back if nothing has used it.
struct Ticket {
  uint16_t& counter;
  uint16_t number;
  bool used = false;
  ~Ticket();
};

/// Where a tensor's values come from, in numbers that are equal on all ranks. They come again at every step
/// of a loop, however long the chain of operators grows.
struct Provenance {
  static constexpr uint64_t kOfModel = uint64_t{1} << 63;
  /// The maker of a parameter's gradient, however autograd has put that together.
  static constexpr uint64_t kGradient = 1;

  /// The last parameter that has entered them, or else a tensor that the program has sharded.
  uint64_t source = 0;
  /// The operator that made them.
  uint64_t maker = 0;
  /// Replicated tensors that have entered them, and that the ranks have yet to compare; see call_subject.h.
  std::shared_ptr<Uncompared> uncompared;

  std::shared_ptr<Ticket> ticket;

  /// These two tell apart what looks alike, such as two steps' results or two models' weights. They need not
  /// come again, so only work outside a model's call goes by them. One is callsOn() when the oldest of the
  /// values were made, or 0.
  uint64_t call = 0;
  /// The other is a hash of a parameter's first values or last writer, and of Python numbers since the call.
  uint64_t contents = 0;

  void inherit(const Provenance& operand) {
    source = std::max(source, operand.source);
    if (operand.call != 0 && (call == 0 || operand.call < call)) call = operand.call;
    contents += operand.contents;
  }
  /// For what a model's call or backward makes.
  void beginAnew(const Mesh& mesh);
  /// For the label of such work's collectives.
  uint64_t particulars(const Mesh& mesh) const;

  /// Call when they enter an operator.
  const Provenance& use() const {
    if (ticket) ticket->used = true;
    return *this;
  }
  bool isOfModel() const { return source >= kOfModel; }

  /// For the mesh's next parameter.
  static Provenance ofParameter(const Mesh& mesh);
  /// For its next tensor of that shape and layout. Those count apart.
  static Provenance ofInput(const Mesh& mesh, uint64_t form);
  /// Counts a call of a model, at which the mesh's ranks have just met, and its inputs from the start again.
  static void noteCall(const Mesh& mesh);
  static uint64_t callsOn(const Mesh& mesh);
  /// Counts its parameters from the start again, at each new model. Ranks may make equal models in any order.
  static void restartParameters(const Mesh& mesh);
  /// The same for all inputs and parameters, once the ranks have found that they were out of step.
  static void restartAll();
};

/// The work that this thread does in a scope, on behalf of which it may communicate.
class Subject {
 public:
  /// It takes the place of an enclosing one. `size` holds what may change from one step to the next.
  Subject(uint64_t label, int64_t size, Provenance results = {})
      : label_(label), size_(size), results_(std::move(results)), outer_(open) {
    open = this;
  }
  ~Subject() { open = outer_; }
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;

  static const Subject* current() { return open; }
  /// That of a tensor which is made now.
  static Provenance ofResults() { return open != nullptr ? open->results_ : Provenance(); }

  uint64_t label() const { return label_; }
  int64_t size() const { return size_; }

 private:
  static inline thread_local const Subject* open = nullptr;
  uint64_t label_;
  int64_t size_;
  Provenance results_;
  const Subject* outer_;
};

/// Mixes two numbers so that their order matters.
constexpr uint64_t mixed(uint64_t first, uint64_t second) {
  const uint64_t product = (first * 0x9E3779B97F4A7C15 + second) * 0xBF58476D1CE4E5B9;
  return product ^ (product >> 31);
}

template <class Numbers>
constexpr uint64_t mixedWith(uint64_t first, const Numbers& others) {
  for (const auto other : others) first = mixed(first, other);
  return first;
}

}  // namespace shardwright
