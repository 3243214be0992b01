#include "allocator/replay/pickle.h"

#include <array>

#include "allocator/replay/workload.h"
#include "allocator/text.h"

namespace shardwright::allocator {
namespace {

using Type = PickleValue::Type;

// The names are those of Python's pickletools.
enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kPersId = 'P',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kInst = 'i',
  kLongBinGet = 'j',
  kObj = 'o',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj = 0x81,
  kExt1 = 0x82,
  kExt2 = 0x83,
  kExt4 = 0x84,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kBinUnicode8 = 0x8d,
  kBinBytes8 = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjEx = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

constexpr uint64_t kNewestProtocol = 5;

}  // namespace

class Pickle::Parser {
 public:
  Parser(Pickle& pickle, std::istream& in, std::string_view dropped)
      : pickle_(pickle), in_(*in.rdbuf()), dropped_(dropped) {}

  PickleValue run() {
    for (uint8_t opcode = byte(); opcode != kStop; opcode = byte()) {
      if (!pushScalar(opcode) && !buildContainer(opcode) && !manage(opcode)) refuse(opcode);
    }
    return top();
  }

 private:
  bool pushScalar(uint8_t opcode) {
    switch (opcode) {
      case kNone:
        return push({});
      case kBinFloat:
        number(8);
        return push({});
      case kNewTrue:
        return push({Type::Integer, 1});
      case kNewFalse:
        return push({Type::Integer, 0});
      case kBinInt1:
        return push({Type::Integer, number(1)});
      case kBinInt2:
        return push({Type::Integer, number(2)});
      case kBinInt:
        return push(signedInteger(4));
      case kLong1:
        return push(signedInteger(number(1)));
      case kShortBinUnicode:
      case kShortBinBytes:
        return pushText(number(1));
      case kBinUnicode:
      case kBinBytes:
        return pushText(number(4));
      case kBinUnicode8:
      case kBinBytes8:
        return pushText(number(8));
      default:
        return false;
    }
  }

  bool buildContainer(uint8_t opcode) {
    switch (opcode) {
      case kEmptyDict:
        return pushContainer(Type::Dict, 0);
      case kEmptyList:
      case kEmptyTuple:
      case kEmptySet:
        return pushContainer(Type::Sequence, 0);
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return pushContainer(Type::Sequence, opcode - kTuple1 + 1);
      case kTuple:
      case kFrozenSet:
        return pushContainer(Type::Sequence, popMark());
      case kAppend:
        return extend(Type::Sequence, 1);
      case kAppends:
      case kAddItems:
        return extend(Type::Sequence, popMark());
      case kSetItem:
        return extend(Type::Dict, 2);
      case kSetItems:
        return extend(Type::Dict, popMark());
      default:
        return false;
    }
  }

  bool manage(uint8_t opcode) {
    switch (opcode) {
      case kProto:
        if (number(1) > kNewestProtocol)
          throw BadInput("the pickle's protocol is newer than 5; save it with protocol 5");
        return true;
      case kFrame:
        number(8);
        return true;
      case kMark:
        if (marks_.size() == kMostNesting) {
          throw BadInput("the data is nested more than " + std::to_string(kMostNesting) +
                         " deep, so it is no snapshot");
        }
        marks_.push_back(stack_.size());
        return true;
      case kPop:
        stack_.erase(last(1), stack_.end());
        return true;
      case kPopMark:
        stack_.erase(last(popMark()), stack_.end());
        return true;
      case kMemoize:
        return remember(memo_.size());
      case kBinPut:
        return remember(number(1));
      case kLongBinPut:
        return remember(number(4));
      case kBinGet:
        return recall(number(1));
      case kLongBinGet:
        return recall(number(4));
      default:
        return false;
    }
  }

  [[noreturn]] void refuse(uint8_t opcode) const {
    constexpr std::array kCalls{kGlobal,   kStackGlobal, kReduce, kBuild, kInst,   kObj,      kNewObj,
                                kNewObjEx, kExt1,        kExt2,   kExt4,  kPersId, kBinPersId};
    if (std::ranges::count(kCalls, opcode) == 0) damaged("an unknown instruction");
    throw BadInput("the pickle asks to run Python code at byte " + std::to_string(offset_ - 1) +
                   ", which a snapshot never does; nothing was run. Pass the file that "
                   "torch.cuda.memory._dump_snapshot wrote");
  }

  [[noreturn]] void damaged(const std::string& what) const {
    throw BadInput("the file is damaged: " + what + " at byte " + std::to_string(offset_) +
                   "; dump the snapshot again, and copy it in binary mode");
  }

  uint8_t byte() {
    const int c = in_.sbumpc();
    if (c == std::istream::traits_type::eof()) damaged("it ends early");
    offset_++;
    return static_cast<uint8_t>(c);
  }

  uint64_t number(size_t bytes) {
    uint64_t value = 0;
    for (size_t i = 0; i < bytes; i++) value |= uint64_t{byte()} << (8 * i);
    return value;
  }

  // Integers that do not fit in 64 bits, signed or unsigned, become Other.
  PickleValue signedInteger(size_t bytes) {
    uint64_t value = number(std::min<size_t>(bytes, 8));
    if (bytes != 0 && bytes < 8 && value >> (8 * bytes - 1) != 0) value |= ~uint64_t{0} << (8 * bytes);
    bool fits = true;
    for (size_t i = 8; i < bytes; i++) fits = byte() == 0 && fits;
    return fits ? PickleValue{Type::Integer, value} : PickleValue{};
  }

  bool push(PickleValue value) {
    stack_.push_back(value);
    return true;
  }

  bool pushText(uint64_t length) {
    if (length > kMostText) damaged("a string longer than " + formatBytes(kMostText));
    std::string& text = pickle_.texts_.emplace_back();
    while (text.size() < length) text += static_cast<char>(byte());
    return push({Type::Text, pickle_.texts_.size() - 1});
  }

  std::vector<PickleValue>::iterator last(size_t count) {
    if (count > stack_.size() - (marks_.empty() ? 0 : marks_.back())) damaged("a missing value");
    return stack_.end() - static_cast<ptrdiff_t>(count);
  }
  PickleValue top() { return *last(1); }

  size_t popMark() {
    if (marks_.empty()) damaged("a missing mark");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  bool pushContainer(Type type, size_t count) {
    pickle_.containers_.emplace_back(last(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return push({type, pickle_.containers_.size() - 1});
  }

  bool extend(Type type, size_t count) {
    const auto target = last(count + 1);
    if (target->type != type || (type == Type::Dict && count % 2 != 0))
      damaged("items for the wrong container");
    for (auto key = target + 1; type == Type::Dict && key != stack_.end(); key += 2) {
      if (key[1].type == Type::Sequence && pickle_.text(*key) == dropped_) {
        pickle_.containers_[key[1].bits] = std::vector<PickleValue>();
      }
    }
    std::vector<PickleValue>& items = pickle_.containers_[target->bits];
    items.insert(items.end(), target + 1, stack_.end());
    stack_.erase(target + 1, stack_.end());
    return true;
  }

  // Writers number their memo densely, so a far index is damage, and must not size the table.
  bool remember(size_t index) {
    if (index > offset_) damaged("a memo index out of range");
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = top();
    return true;
  }

  bool recall(size_t index) {
    if (index >= memo_.size()) damaged("a reference to nothing");
    return push(memo_[index]);
  }

  Pickle& pickle_;
  std::streambuf& in_;
  std::string_view dropped_;
  size_t offset_ = 0;
  std::vector<PickleValue> stack_;
  std::vector<size_t> marks_;
  std::deque<PickleValue> memo_;
};

Pickle::Pickle(std::istream& in, std::string_view dropped) { root_ = Parser(*this, in, dropped).run(); }

std::string_view Pickle::text(PickleValue value) const {
  return value.type == Type::Text ? std::string_view(texts_[value.bits]) : std::string_view();
}

const std::vector<PickleValue>& Pickle::items(PickleValue value) const {
  static const std::vector<PickleValue> kNothing;
  return value.type == Type::Sequence ? containers_[value.bits] : kNothing;
}

const PickleValue* Pickle::find(PickleValue dict, std::string_view key) const {
  if (dict.type != Type::Dict) return nullptr;
  const std::vector<PickleValue>& items = containers_[dict.bits];
  for (size_t i = items.size(); i != 0; i -= 2) {
    if (text(items[i - 2]) == key) return &items[i - 1];
  }
  return nullptr;
}

}  // namespace shardwright::allocator
