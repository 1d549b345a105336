#include "bench/load/openai_stream.h"

#include "common/base/json.h"

namespace kvrelay::load {
namespace {

template <typename T>
T Get(const Json& object, const char* name, T absent = {}) {
  const Json* member = FindMember(object, name);
  return member ? member->get<T>() : absent;
}

// A chunk counts as one token, unless it only opens or closes the answer.
void TakeChoice(const Json& choice, Call& call) {
  const Json* delta = FindMember(choice, "delta");
  const std::string text =
      delta ? Get<std::string>(*delta, "reasoning_content") + Get<std::string>(*delta, "content")
            : Get<std::string>(choice, "text");
  const bool is_finished = FindMember(choice, "finish_reason") != nullptr;
  const bool is_frame = text.empty() && (is_finished || (delta && FindMember(*delta, "role")));
  call.NoteTokens(Get<int>(choice, "index"), is_frame ? 0 : 1, text, is_finished);
}

void TakeUsage(const Json& event, Record& record) {
  if (const Json* usage = FindMember(event, "usage")) {
    record.num_prompt_tokens = Get<int>(*usage, "prompt_tokens");
    record.num_output_tokens = Get<int>(*usage, "completion_tokens");
    record.num_cached_tokens =
        Get<int>(Get<Json>(*usage, "prompt_tokens_details"), "cached_tokens");
  }
  // llama.cpp's server reports its drafts here.
  if (const Json* timings = FindMember(event, "timings")) {
    if (const Json* accepted = FindMember(*timings, "draft_n_accepted"))
      record.num_accepted_drafts = accepted->get<int>();
  }
  if (const Json* ours = FindMember(event, "kvrelay")) {
    record.num_accepted_drafts = Get<int>(*ours, "accepted_draft_tokens");
    record.num_remote_tokens = Get<int>(*ours, "remote_tokens");
    record.kv_bytes = Get<int64_t>(*ours, "kv_bytes_received");
    record.fell_back = !Get<std::string>(*ours, "fallback").empty();
    record.split = {Get<double>(*ours, "queue_ms"), Get<double>(*ours, "prefill_ms"),
                    Get<double>(*ours, "transfer_ms")};
  }
}

}  // namespace

std::string OpenAiBody(const Call& call, const std::string& model) {
  Json body = {{"model", model},
               {"max_tokens", call.max_tokens},
               {"temperature", call.temperature},
               {"seed", call.seed},
               {"stream", true},
               {"stream_options", {{"include_usage", true}}}};
  if (call.num_choices > 1) body["n"] = call.num_choices;
  if (call.ignores_eos) {
    body.update({{"ignore_eos", true},
                 {"top_p", 1},
                 {"top_k", -1},
                 {"min_p", 0},
                 {"repetition_penalty", 1}});
  }
  if (call.messages.empty()) body["prompt"] = call.text;
  for (const Message& message : call.messages)
    body["messages"].push_back({{"role", message.role}, {"content", message.content}});
  return body.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string OpenAiError(const std::string& body) {
  const Json parsed = Json::parse(body, nullptr, /*allow_exceptions=*/false);
  const Json* error = FindMember(parsed, "error");
  const Json* message = FindMember(error ? *error : parsed, "message");
  return message && message->is_string() ? message->get<std::string>() : body;
}

void OpenAiStream::Feed(std::string_view bytes) {
  for (size_t end = 0; (end = bytes.find('\n')) != bytes.npos; bytes.remove_prefix(end + 1)) {
    line_ += bytes.substr(0, end);
    if (line_.starts_with("data:")) TakeEvent(std::string_view{line_}.substr(5));
    line_.clear();
  }
  line_ += bytes;
}

void OpenAiStream::TakeEvent(std::string_view data) {
  if (const size_t first = data.find_first_not_of(" \r");
      first == data.npos || data.substr(first).starts_with("[DONE]"))
    return;
  try {
    const Json event = Json::parse(data);
    if (FindMember(event, "error"))
      return call_.Fail("error event", OpenAiError(std::string(data)));
    if (const Json* choices = FindMember(event, "choices")) {
      for (const Json& choice : *choices) TakeChoice(choice, call_);
    }
    TakeUsage(event, call_.record);
  } catch (const Json::exception& error) {
    call_.Fail("bad stream", error.what());
  }
}

}  // namespace kvrelay::load
