#include "common/grammar/grammar_compiler.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/grammar/child.h"
#include "common/grammar/child_protocol.h"
#include "common/grammar/matcher.h"

namespace kvrelay {
namespace {

std::string_view NameOfKind(Constraint::Kind kind) {
  switch (kind) {
    case Constraint::Kind::kJsonSchema:
      return "JSON schema";
    case Constraint::Kind::kRegex:
      return "regular expression";
    case Constraint::Kind::kChoice:
      return "list of choices";
    case Constraint::Kind::kGrammar:
      return "grammar";
    default:
      return "structural tag";
  }
}

absl::Status CheckConstraintText(const Constraint& constraint, int64_t max_bytes) {
  int64_t size_bytes = std::ssize(constraint.text);
  for (const std::string& choice : constraint.choices) size_bytes += std::ssize(choice) + 1;
  if (size_bytes > max_bytes) {
    return InvalidArgument("it has ", size_bytes, " bytes, and the limit is ", max_bytes);
  }
  for (const std::string& choice : constraint.choices) KVRELAY_RETURN_IF_ERROR(CheckUtf8(choice));
  // xgrammar would stop reading there.
  if (constraint.text.find('\0') != std::string::npos) return InvalidArgument("it has a zero byte");
  return CheckUtf8(constraint.text);
}

}  // namespace

class GrammarCompiler::Impl {
 public:
  Impl(const Tokenizer& tokenizer, int vocab_size, std::vector<Token> end_tokens,
       const GrammarLimits& limits)
      : tokenizer_(tokenizer),
        vocab_size_(vocab_size),
        end_tokens_(std::move(end_tokens)),
        limits_(limits) {
    std::erase_if(end_tokens_, [&](Token token) { return token < 0 || token >= vocab_size; });
  }

  ~Impl() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    for (const Entries::iterator entry : queue_) {
      for (const auto& waiter : entry->second.waiters)
        waiter->Answer(absl::UnavailableError("the worker is stopping"));
    }
  }

  void Compile(const Constraint& constraint, Tenant tenant, Done done,
               const std::stop_token& cancel) {
    const absl::Status status = CheckConstraintText(constraint, limits_.max_constraint_bytes);
    if (!status.ok()) return done(Annotate(status, NameOfKind(constraint.kind)));
    Key key(tenant, PackStrings({Cat(static_cast<int>(constraint.kind)), constraint.text}) +
                        PackStrings(constraint.choices));

    auto waiter = std::make_unique<Waiter>(std::move(done), cancel);
    std::unique_lock lock(mutex_);
    auto entry = entries_.find(key);
    if (entry != entries_.end() && entry->second.grammar != nullptr) {
      ++stats_.num_cache_hits;
      recent_.splice(recent_.end(), recent_, entry->second.place);
      std::shared_ptr<const Grammar> grammar = entry->second.grammar;
      lock.unlock();
      return waiter->Answer(std::move(grammar));
    }
    if (stats_.num_waiting >= limits_.max_waiting ||
        loads_[tenant].num_waiting >= ShareOf(limits_.max_waiting)) {
      lock.unlock();
      return waiter->Answer(
          Error(absl::StatusCode::kResourceExhausted,
                "too many requests are waiting for grammars to compile (the limit is ",
                limits_.max_waiting, ", and half of that for one tenant); try again later"));
    }
    if (entry == entries_.end()) {
      entry = entries_.emplace(std::move(key), Entry{.kind = constraint.kind}).first;
      queue_.push_back(entry);
      if (std::ssize(threads_) < limits_.max_running) threads_.emplace_back([this] { Work(); });
      changed_.notify_all();
    }
    entry->second.waiters.push_back(std::move(waiter));
    ++loads_[tenant].num_waiting;
    ++stats_.num_waiting;
  }

  Stats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

 private:
  // A tenant, and a constraint as kvrelay-grammar reads it. Tenants share no grammars, so that one
  // cannot learn from a quick answer what another has sent.
  using Key = std::pair<Tenant, std::string>;

  // Answers its caller once: with the result, or as soon as the caller cancels.
  class Waiter {
   public:
    Waiter(Done done, const std::stop_token& cancel)
        : done_(std::move(done)), on_cancel_(cancel, [this] { Answer(CallerCancelled()); }) {}

    bool still_waits() const { return !is_answered_; }
    void Answer(Result result) {
      if (!is_answered_.exchange(true)) std::exchange(done_, nullptr)(std::move(result));
    }

   private:
    Done done_;
    std::atomic<bool> is_answered_ = false;
    std::stop_callback<std::function<void()>> on_cancel_;
  };
  using Waiters = std::vector<std::unique_ptr<Waiter>>;

  struct Entry {
    Constraint::Kind kind;
    Waiters waiters;
    // The rest is set once it is compiled.
    std::shared_ptr<const Grammar> grammar;
    int64_t size_bytes = 0;
    std::list<const Key*>::iterator place;  // In `recent_`.
  };
  using Entries = std::map<Key, Entry>;

  struct TenantLoad {
    int num_running = 0;
    int64_t num_waiting = 0;
    int64_t last_start = 0;  // The value of `num_starts_` when its last compilation started.
  };

  static int ShareOf(int limit) { return std::max(1, limit / 2); }

  // Tenants take turns, and none gets all the threads.
  std::list<Entries::iterator>::iterator NextInQueue() {
    auto next = queue_.end();
    for (auto job = queue_.begin(); job != queue_.end(); ++job) {
      const TenantLoad& load = loads_[(*job)->first.first];
      if (load.num_running >= ShareOf(limits_.max_running)) continue;
      if (next == queue_.end() || load.last_start < loads_[(*next)->first.first].last_start) {
        next = job;
      }
    }
    return next;
  }

  void Work() {
    // On Linux this lowers the priority of one thread, and the child processes inherit it.
    setpriority(PRIO_PROCESS, gettid(), 10);
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopping_ || NextInQueue() != queue_.end(); });
      if (stopping_) return;
      const auto next = NextInQueue();
      const Entries::iterator entry = *next;
      queue_.erase(next);
      TenantLoad& load = loads_[entry->first.first];
      ++load.num_running;
      load.last_start = ++num_starts_;

      int64_t size_bytes = std::ssize(entry->first.second);
      Result result = CallerCancelled();
      if (std::ranges::any_of(entry->second.waiters, &Waiter::still_waits)) {
        lock.unlock();
        result = Build(entry->first.second, entry->second.kind, size_bytes);
        if (!result.ok()) result = Annotate(result.status(), NameOfKind(entry->second.kind));
        lock.lock();
        ++(result.ok() ? stats_.num_compiled : stats_.num_failed);
      }

      Waiters waiters = std::exchange(entry->second.waiters, {});
      --load.num_running;
      load.num_waiting -= std::ssize(waiters);
      stats_.num_waiting -= std::ssize(waiters);
      if (result.ok()) {
        Cache(entry, *result, size_bytes);
      } else {
        entries_.erase(entry);
      }
      lock.unlock();
      changed_.notify_all();
      for (const auto& waiter : waiters) waiter->Answer(result);
    }
  }

  // Adds the grammar's size to `size_bytes`.
  Result Build(const std::string& packed, Constraint::Kind kind, int64_t& size_bytes) {
    std::call_once(vocabulary_once_, [&] {
      vocabulary_ = std::make_shared<GrammarVocabulary>(tokenizer_, vocab_size_, end_tokens_);
    });
    KVRELAY_ASSIGN_OR_RETURN(const std::string serialized,
                             RunGrammarChild(vocabulary_->packed + packed, limits_, stopping_));
    const auto read = xgrammar::CompiledGrammar::DeserializeJSON(serialized, vocabulary_->info);
    const auto* compiled = std::get_if<xgrammar::CompiledGrammar>(&read);
    if (compiled == nullptr) {
      return Error(absl::StatusCode::kInternal, "cannot read what kvrelay-grammar made of it: ",
                   std::visit([](const auto& error) { return error.what(); }, std::get<1>(read)));
    }
    size_bytes += static_cast<int64_t>(compiled->MemorySizeBytes());
    return WrapGrammar(*compiled, vocabulary_, kind == Constraint::Kind::kStructuralTag);
  }

  void Cache(Entries::iterator entry, std::shared_ptr<const Grammar> grammar, int64_t size_bytes) {
    entry->second.grammar = std::move(grammar);
    entry->second.size_bytes = size_bytes;
    entry->second.place = recent_.insert(recent_.end(), &entry->first);
    stats_.cache_bytes += size_bytes;
    while (stats_.cache_bytes > limits_.max_cache_bytes) {
      const auto oldest = entries_.find(*recent_.front());
      stats_.cache_bytes -= oldest->second.size_bytes;
      recent_.pop_front();
      entries_.erase(oldest);
    }
  }

  const Tokenizer& tokenizer_;
  const int vocab_size_;
  std::vector<Token> end_tokens_;
  const GrammarLimits limits_;
  std::once_flag vocabulary_once_;
  std::shared_ptr<const GrammarVocabulary> vocabulary_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> stopping_ = false;
  Entries entries_;                     // Those that wait, are being compiled or are cached.
  std::list<Entries::iterator> queue_;  // Those that wait for a thread.
  std::list<const Key*> recent_;        // Those that are cached, least recently used first.
  std::map<Tenant, TenantLoad> loads_;
  int64_t num_starts_ = 0;
  Stats stats_;
  std::vector<std::thread> threads_;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab_size,
                                 std::vector<Token> end_tokens, const GrammarLimits& limits)
    : impl_(std::make_unique<Impl>(tokenizer, vocab_size, std::move(end_tokens), limits)) {}

GrammarCompiler::~GrammarCompiler() = default;

void GrammarCompiler::Compile(const Constraint& constraint, Tenant tenant, Done done,
                              const std::stop_token& cancel) {
  impl_->Compile(constraint, tenant, std::move(done), cancel);
}

GrammarCompiler::Stats GrammarCompiler::stats() const { return impl_->stats(); }

}  // namespace kvrelay
