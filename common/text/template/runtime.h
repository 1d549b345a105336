#pragma once

#include <memory>
#include <memory_resource>
#include <string>

#include "common/text/sourced_text.h"
#include "common/text/template/source_map.h"
#include "common/text/template/value.h"

namespace kvrelay::jinja {

// What one rendering may use.
struct Limits {
  size_t max_steps = 20'000'000;  // Expressions, statements and items visited.
  // All allocations together, since nothing is freed along the way.
  size_t max_memory_bytes = 512 << 20;
  size_t max_text_bytes = 32 << 20;  // One string, and the output.
  size_t max_items = 1 << 20;        // One list.
  int max_depth = 500;               // Nested expressions, blocks, macro calls and values.
};

// The memory and the budget of one rendering. It owns every value made through it until it is
// destroyed, so cycles and long chains need no care. Going over a limit throws TemplateError.
// It also knows who wrote each byte of its strings. Not thread-safe.
class Runtime {
 public:
  explicit Runtime(const Limits& limits = {}) : limits_(limits) {}

  // These copy their argument.
  String NewString(std::string_view text, Source source);
  String NewString(const SourcedText& text);
  Sequence NewSequence(Items items, Sequence::Kind kind = Sequence::kList);
  const Dict* NewDict(Dict dict);
  Namespace* NewNamespace(Dict attributes);
  Iterator* NewIterator(Items items);
  template <typename T>
  T* New(T object) {
    Charge(sizeof(T) + kOverheadBytes);
    auto owned = std::make_shared<T>(std::move(object));
    objects_.push_back(owned);
    return owned.get();
  }

  // Concatenates. Extending an earlier result takes amortised time in the size of `right` alone.
  std::string_view Concat(std::string_view left, std::string_view right);
  Items Concat(Items left, Items right);

  // Removes and returns a prefix of `text` whose bytes have one source. `text` must not be empty.
  SourceMap::Run TakeRun(std::string_view& text);
  // The least trusted source of any byte of `text`.
  Source SourceOf(std::string_view text);

  // Append to a string or list that is being built, within the limits. The bytes of `text` keep
  // their sources. Text that has been computed from other text must be given that text's `source`.
  void Append(SourcedText& out, std::string_view text);
  void Append(SourcedText& out, std::string_view text, Source source);
  void Append(std::vector<Value>& out, const Value& item);

  // Count work: steps, or bytes read in a tight loop.
  void Spend(size_t num_steps);
  void Scan(size_t size_bytes) { Spend(1 + size_bytes / 32); }
  size_t num_steps() const { return num_steps_; }

  // Counts a step, and one level of recursion for as long as it lives.
  class Level {
   public:
    explicit Level(Runtime& runtime);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --runtime_.depth_; }

   private:
    Runtime& runtime_;
  };

 private:
  static constexpr size_t kOverheadBytes = 64;  // For a heap allocation and its bookkeeping.

  void Mark(std::string_view text, Source source);
  void CopySources(std::string_view from, const char* to);
  void Charge(size_t size_bytes);
  void ChargeEntries(const Dict& dict);
  void CheckTextSize(size_t size_bytes) const;
  void CheckNumItems(size_t num_items) const;
  template <typename T>
  T* Allocate(size_t count);
  template <typename T>
  std::span<const T> Extend(std::span<const T> left, std::span<const T> right);

  // Unused room after a result of Concat().
  struct Spare {
    void* begin;
    size_t count;
  };

  const Limits limits_;
  size_t num_steps_ = 0;
  size_t memory_bytes_ = 0;
  int depth_ = 0;
  std::pmr::monotonic_buffer_resource arena_;
  SourceMap sources_;
  std::vector<std::shared_ptr<void>> objects_;
  // Indexed by the address at which the result ends.
  std::unordered_map<const void*, Spare> spare_;
};

}  // namespace kvrelay::jinja
