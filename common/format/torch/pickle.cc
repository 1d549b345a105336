#include "common/format/torch/pickle.h"

#include <absl/strings/escaping.h>

#include <map>

#include "common/format/byte_reader.h"

namespace kvrelay::torch {
namespace {

using Kind = Value::Kind;

// A tensor takes about 30 steps. No step keeps more than one value or reference.
constexpr int64_t kMaxSteps = 2'000'000;
constexpr uint64_t kMaxStringBytes = 1024;
constexpr std::string_view kOrderedDict = "collections.OrderedDict";

// Python's pickletools describes them.
enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

absl::Status Malformed(std::string_view what) {
  return InvalidArgument("its pickle is malformed: ", what);
}

// The stack machine, for one pickle.
class Machine {
 public:
  Machine(std::string_view& input, absl::FunctionRef<bool(std::string_view)> is_allowed,
          std::deque<Value>& values, int64_t& num_steps)
      : input_(input), is_allowed_(is_allowed), values_(values), num_steps_(num_steps) {}

  absl::StatusOr<const Value*> Run() {
    while (++num_steps_ <= kMaxSteps) {
      KVRELAY_ASSIGN_OR_RETURN(const uint64_t byte, TakeInteger(input_, 1));
      const auto opcode = static_cast<Opcode>(byte);
      if (opcode == Opcode::kStop) return Top();
      KVRELAY_RETURN_IF_ERROR(Step(opcode));
    }
    return InvalidArgument("its pickle takes more than ", kMaxSteps, " steps");
  }

 private:
  using Items = std::vector<const Value*>;

  absl::Status Step(Opcode opcode) {
    // clang-format off
    switch (opcode) {
      case Opcode::kProto:           return Take(input_, 1).status();
      case Opcode::kFrame:           return Take(input_, 8).status();
      case Opcode::kMark:            marks_.push_back(stack_.size()); return absl::OkStatus();
      case Opcode::kNone:            return Push({});
      case Opcode::kNewFalse:        return Push({.kind = Kind::kInteger, .integer = 0});
      case Opcode::kNewTrue:         return Push({.kind = Kind::kInteger, .integer = 1});
      case Opcode::kBinInt1:         return PushInteger(1, /*is_signed=*/false);
      case Opcode::kBinInt2:         return PushInteger(2, /*is_signed=*/false);
      case Opcode::kBinInt:          return PushInteger(4, /*is_signed=*/true);
      case Opcode::kLong1:           return PushLong();
      case Opcode::kBinFloat:        return PushFloat();
      case Opcode::kShortBinString:
      case Opcode::kShortBinUnicode: return PushString(1);
      case Opcode::kBinString:
      case Opcode::kBinUnicode:      return PushString(4);
      case Opcode::kEmptyDict:       return Push({.kind = Kind::kDict});
      case Opcode::kEmptyList:
      case Opcode::kEmptyTuple:      return Push({.kind = Kind::kSequence});
      case Opcode::kTuple1:          return Wrap(Kind::kSequence, Pop(1));
      case Opcode::kTuple2:          return Wrap(Kind::kSequence, Pop(2));
      case Opcode::kTuple3:          return Wrap(Kind::kSequence, Pop(3));
      case Opcode::kTuple:           return Wrap(Kind::kSequence, PopToMark());
      case Opcode::kBinPersId:       return Wrap(Kind::kPersistent, Pop(1));
      case Opcode::kAppend:          return Extend(Kind::kSequence, Pop(1));
      case Opcode::kAppends:         return Extend(Kind::kSequence, PopToMark());
      case Opcode::kSetItem:         return Extend(Kind::kDict, Pop(2));
      case Opcode::kSetItems:        return Extend(Kind::kDict, PopToMark());
      case Opcode::kBinPut:          return Remember(TakeInteger(input_, 1));
      case Opcode::kLongBinPut:      return Remember(TakeInteger(input_, 4));
      case Opcode::kMemoize:         return Remember(memo_.size());
      case Opcode::kBinGet:          return Recall(TakeInteger(input_, 1));
      case Opcode::kLongBinGet:      return Recall(TakeInteger(input_, 4));
      case Opcode::kGlobal:          return PushNameFromInput();
      case Opcode::kStackGlobal:     return PushNameFromStack();
      case Opcode::kReduce:          return RecordCall();
      case Opcode::kBuild:           return DropAttributes();
      default:
        return Unimplemented("its pickle has the opcode 0x", absl::Hex(static_cast<int>(opcode)),
                             ", which a dictionary of tensors has no use for");
    }
    // clang-format on
  }

  absl::Status Push(Value value) {
    num_steps_ += std::ssize(value.text) / 64;
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return absl::OkStatus();
  }

  // The stack above its last mark, which is all that an opcode may touch.
  size_t num_reachable() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  absl::StatusOr<Value*> Top() const {
    if (num_reachable() == 0) return Malformed("the stack is empty");
    return stack_.back();
  }

  absl::StatusOr<Items> Pop(size_t count) {
    if (count > num_reachable()) return Malformed("the stack is too short");
    Items items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  absl::StatusOr<Items> PopToMark() {
    if (marks_.empty()) return Malformed("a mark is missing");
    const size_t count = num_reachable();
    marks_.pop_back();
    return Pop(count);
  }

  absl::Status PushInteger(int size, bool is_signed) {
    KVRELAY_ASSIGN_OR_RETURN(uint64_t bits, TakeInteger(input_, size));
    const bool is_negative = is_signed && size > 0 && (bits >> (8 * size - 1)) != 0;
    if (is_negative && size < 8) bits |= ~uint64_t{0} << (8 * size);
    return Push({.kind = Kind::kInteger, .integer = static_cast<int64_t>(bits)});
  }

  absl::Status PushLong() {
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t size, TakeInteger(input_, 1));
    if (size <= 8) return PushInteger(static_cast<int>(size), /*is_signed=*/true);
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view bytes, Take(input_, size));
    return Push({.kind = Kind::kBigInteger, .text = std::string(bytes)});
  }

  absl::Status PushFloat() {
    KVRELAY_RETURN_IF_ERROR(Take(input_, 8).status());
    return Push({.kind = Kind::kFloat});
  }

  absl::Status PushString(int length_size) {
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t size, TakeInteger(input_, length_size));
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view text, Take(input_, size));
    if (size > kMaxStringBytes) {
      return InvalidArgument("its pickle has a string of more than ", kMaxStringBytes, " bytes");
    }
    return Push({.kind = Kind::kString, .text = std::string(text)});
  }

  absl::Status Wrap(Kind kind, absl::StatusOr<Items> items) {
    if (!items.ok()) return items.status();
    return Push({.kind = kind, .items = *std::move(items)});
  }

  absl::Status Extend(Kind kind, const absl::StatusOr<Items>& items) {
    if (!items.ok()) return items.status();
    KVRELAY_ASSIGN_OR_RETURN(Value* const container, Top());
    if (container->kind != kind) return Malformed("items are added to what cannot hold them");
    if (kind == Kind::kDict && items->size() % 2 != 0) return Malformed("a key has no value");
    container->items.insert(container->items.end(), items->begin(), items->end());
    return absl::OkStatus();
  }

  absl::Status Remember(const absl::StatusOr<uint64_t>& key) {
    if (!key.ok()) return key.status();
    KVRELAY_ASSIGN_OR_RETURN(Value* const top, Top());
    memo_[*key] = top;
    return absl::OkStatus();
  }

  absl::Status Recall(const absl::StatusOr<uint64_t>& key) {
    if (!key.ok()) return key.status();
    const auto found = memo_.find(*key);
    if (found == memo_.end()) return Malformed("it refers to a value that it has not stored");
    stack_.push_back(found->second);
    return absl::OkStatus();
  }

  absl::StatusOr<std::string_view> TakeLine() {
    const size_t size = input_.substr(0, kMaxStringBytes).find('\n');
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view line, Take(input_, size));
    input_.remove_prefix(1);
    return line;
  }

  absl::Status PushNameFromInput() {
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view module, TakeLine());
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view name, TakeLine());
    return PushName(Cat(module, ".", name));
  }

  absl::Status PushNameFromStack() {
    KVRELAY_ASSIGN_OR_RETURN(const Items parts, Pop(2));
    return PushName(Cat(parts[0]->text, ".", parts[1]->text));
  }

  absl::Status PushName(std::string name) {
    if (name != kOrderedDict && !is_allowed_(name)) {
      return Unimplemented("its pickle asks for ", absl::CHexEscape(name),
                           ", and kvrelay runs no code from a checkpoint; use a file that holds "
                           "only a state dict of plain tensors");
    }
    return Push({.kind = Kind::kName, .text = std::move(name)});
  }

  absl::Status RecordCall() {
    KVRELAY_ASSIGN_OR_RETURN(Items call, Pop(2));
    if (call[0]->kind != Kind::kName || call[1]->kind != Kind::kSequence) {
      return Malformed("a call needs a name and a tuple");
    }
    if (call[0]->text == kOrderedDict) return PushOrderedDict(call[1]->items);
    return Wrap(Kind::kCall, std::move(call));
  }

  // Python 3 passes no argument and sets the items later. Python 2 passed a list of pairs.
  absl::Status PushOrderedDict(const Items& arguments) {
    Value dict{.kind = Kind::kDict};
    if (arguments.empty()) return Push(std::move(dict));
    num_steps_ += std::ssize(arguments[0]->items);
    for (const Value* pair : arguments[0]->items) {
      if (pair->items.size() != 2) return Malformed("an OrderedDict is not made of pairs");
      dict.items.insert(dict.items.end(), pair->items.begin(), pair->items.end());
    }
    return Push(std::move(dict));
  }

  // A state dict has the attribute _metadata, with the versions of its modules.
  absl::Status DropAttributes() {
    KVRELAY_RETURN_IF_ERROR(Pop(1).status());
    KVRELAY_ASSIGN_OR_RETURN(const Value* const object, Top());
    if (object->kind == Kind::kDict) return absl::OkStatus();
    return Unimplemented("its pickle sets the state of an object that is not a dictionary");
  }

  std::string_view& input_;
  const absl::FunctionRef<bool(std::string_view)> is_allowed_;
  std::deque<Value>& values_;
  int64_t& num_steps_;
  std::vector<Value*> stack_;
  std::vector<size_t> marks_;  // heights of the stack
  std::map<uint64_t, Value*> memo_;
};

}  // namespace

absl::StatusOr<const Value*> PickleReader::Read(
    std::string_view& input, absl::FunctionRef<bool(std::string_view)> is_allowed) {
  return Machine(input, is_allowed, values_, num_steps_).Run();
}

}  // namespace kvrelay::torch
