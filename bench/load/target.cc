#include "bench/load/target.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay::load {

constexpr size_t kMaxMessageBytes = 500;

void Call::NoteTokens(int choice, int count, std::string_view piece, bool is_finished) {
  if (choice < 0 || choice >= num_choices)
    return Fail("bad stream", Cat("there is no choice ", choice));
  choices_.resize(num_choices);
  record.answers.resize(num_choices);
  record.answers[choice] += piece;
  Choice& own = choices_[choice];
  const TimePoint now = Clock::now();
  own.is_finished |= is_finished;
  if (is_finished && count == 0 && own.first_token) own.bare_finish = now;
  // An answer that ends without any token counts as having had its first token now.
  for (int i = 0; i < count || (is_finished && !own.first_token); ++i) {
    if (own.first_token)
      record.gaps_ms.push_back(static_cast<float>(ToMillis(now - own.last_token)));
    own.first_token = own.first_token.value_or(now);
    own.last_token = now;
    ++num_seen_tokens_;
    if (!record.first_token_ms) record.first_token_ms = ToMillis(now - scheduled);
  }
}

void Call::Fail(std::string kind, std::string_view message) {
  if (!record.error_kind.empty()) return;
  record.error_kind = std::move(kind);
  record.error = ToValidUtf8(message.substr(0, kMaxMessageBytes));
}

void Call::End() {
  record.total_ms = ToMillis(Clock::now() - scheduled);
  if (std::ranges::count(choices_, true, &Choice::is_finished) < num_choices) {
    Fail("broken stream", "it ended before every choice had a finish reason");
  }
  // If the server counts more tokens than were seen, an empty last chunk stood for the end token.
  for (Choice& choice : choices_) {
    if (!choice.bare_finish || num_seen_tokens_ >= record.num_output_tokens) continue;
    ++num_seen_tokens_;
    record.gaps_ms.push_back(static_cast<float>(ToMillis(*choice.bare_finish - choice.last_token)));
    choice.last_token = *choice.bare_finish;
  }
  if (record.num_output_tokens == 0) record.num_output_tokens = num_seen_tokens_;
  Duration decoding{};
  for (const Choice& choice : choices_)
    decoding += choice.last_token - choice.first_token.value_or(choice.last_token);
  if (record.num_output_tokens > num_choices)
    record.per_token_ms = ToMillis(decoding) / (record.num_output_tokens - num_choices);
  std::exchange(done, nullptr)();
}

}  // namespace kvrelay::load
