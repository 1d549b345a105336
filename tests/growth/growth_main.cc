// Usage: growth [MODEL_FOLDER]
// Prints the second table of docs/limits.md: the CPU time and the peak memory of each job, at a
// usual size and at ten times that. The folder gives the tokenizer and the chat template.
#include <absl/strings/str_format.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ctime>
#include <fstream>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/format/state_file.h"
#include "decode_service/http/openai/requests.h"
#include "decode_service/serving/completion_batch.h"
#include "decode_service/serving/output_stream.h"
#include "kernels/reference/reference_backend.h"
#include "tests/common/engine/chain_model.h"
#include "tests/decode_service/sessions/session_rig.h"
#include "tests/support/files.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

struct Cost {
  double cpu_ms = 0;
  double peak_mib = 0;
};

// Prepares a job of some size, and gives what is to be measured to Measure().
using Job = std::function<Cost(int size)>;

double StatusMib(std::string_view field) {
  const std::string status = Slurp("/proc/self/status");
  return std::stod(status.substr(status.find(field) + field.size())) / 1024;
}

Cost Measure(const std::function<bool()>& work) {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";  // resets the peak
  const double before_mib = StatusMib("VmRSS:");
  const std::clock_t start = std::clock();
  KVRELAY_CHECK(work());
  return {1e3 * (std::clock() - start) / CLOCKS_PER_SEC, StatusMib("VmHWM:") - before_mib};
}

// The quickest of several runs, each in a process of its own.
Cost Best(const Job& job, int size) {
  constexpr int kNumRuns = 5;
  static const std::span costs(
      static_cast<Cost*>(mmap(nullptr, kNumRuns * sizeof(Cost), PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0)),
      kNumRuns);
  for (Cost& cost : costs) {
    if (fork() == 0) {
      cost = job(size);
      _exit(0);
    }
    int status = 0;
    KVRELAY_CHECK(wait(&status) > 0 && status == 0);
  }
  return std::ranges::min(costs, {}, &Cost::cpu_ms);
}

void Report(const char* name, int size, const Job& job) {
  const Cost usual = Best(job, size), large = Best(job, 10 * size);
  absl::PrintF("| %s | %d | %.1f | %.1f | %.1f | %.1f | %.1f |\n", name, size, usual.cpu_ms,
               large.cpu_ms, large.cpu_ms / usual.cpu_ms, usual.peak_mib, large.peak_mib);
  std::fflush(stdout);
}

std::string Repeat(std::string_view text, int count) {
  std::string repeated;
  for (int i = 0; i < count; ++i) repeated += text;
  return repeated;
}

const std::string& Prose() {
  static const std::string text = Slurp(SourcePath("LICENSE"));
  return text;
}

Job Encode(const Tokenizer& tokenizer, const std::string& unit) {
  return [&tokenizer, unit](int kib) {
    const std::string text = Repeat(unit, 1024 * kib / unit.size() + 1).substr(0, 1024 * kib);
    return Measure([&] { return tokenizer.Encode(text, true).ok(); });
  };
}

// From the body's bytes to the prompt's tokens.
Cost ReadChat(const PromptEncoder& encoder, const std::string& body) {
  return Measure([&] {
    const OrderedJson json = ParseOrderedJson(body).value();
    http::Fields fields(json);
    const auto request = http::openai::ReadChatCompletion(fields);
    return fields.Finish().ok() &&
           MakeBatch(request.batch, Caller(), encoder, {}, encoder.tokenizer().vocab_size()).ok();
  });
}

void ReportJson(const PromptEncoder& encoder) {
  const std::string message =
      OrderedJson{{"role", "user"}, {"content", Prose().substr(1000, 400)}}.dump();
  Report("OpenAI chat, messages of 400 bytes", 200, [&](int count) {
    return ReadChat(encoder,
                    Cat(R"({"messages":[)", Repeat(message + ",", count - 1), message, "]}"));
  });
  const auto with_variable = [&](const std::string& value) {
    return ReadChat(encoder, Cat(R"({"chat_template_kwargs":{"a":)", value, R"(},"messages":[)",
                                 message, "]}"));
  };
  const auto members = [](int count) {
    std::string text;
    for (int i = 0; i < count; ++i) text += Cat(",\"", 10'000 + i, "\":0");
    return text + "}";
  };
  Report("template variables, members in each of 100 objects", 100, [&](int count) {
    return with_variable(Cat("[", Repeat(R"({"a":0)" + members(count) + ",", 100), "0]"));
  });
  Report("template variables, levels around 20,000 strings", 6, [&](int depth) {
    return with_variable(Cat(Repeat(R"({"a":)", depth), "[", Repeat(R"("a",)", 20'000), "0]",
                             Repeat(members(16), depth)));
  });
  Report("an imported chat, messages of 400 bytes", 1000, [&](int count) {
    const std::string json =
        Cat(R"({"messages":[)", Repeat(message + ",", count - 1), message, "]}");
    return Measure([&] { return Transcript::FromJson(json).ok(); });
  });
}

Cost Render(int num_messages, int num_tools) {
  const auto chat_template = ChatTemplate::Load(DataPath("templates/models/reasoning")).value();
  const std::vector<ChatMessage> messages(num_messages, {"assistant", Prose().substr(1000, 400)});
  const std::string tool = R"({"name": "f", "parameters": {"a": {"type": "string"}, "b": [1, 2]}})";
  const ChatOptions options{true,
                            Cat(R"({"tools": [)", Repeat(tool + ",", num_tools - 1), tool, "]}")};
  return Measure([&] { return chat_template->Render(messages, options).ok(); });
}

// With a model that costs next to nothing.
Cost Generate(const Tokenizer& tokenizer, int num_choices, int num_stops, int stop_bytes) {
  ChainModel model;
  const auto backend = CreateReferenceBackend();
  const auto store = backend->CreateKvStore(model.info().Geometry(16, DType::kF32), 1000);
  Engine engine(model, *store, {});
  const Generation generation{
      .request = {.input = {SomeTokens(20)},
                  .task = GenerateTask{.stop = {.max_tokens = 50},
                                       .num_choices = num_choices,
                                       .needs_confirmation = true}},
      .stop_strings = std::vector(num_stops, Prose().substr(1000, stop_bytes))};
  return Measure([&] {
    // The text is made on the engine's thread here, so that one thread does all that is measured.
    OutputStream output(engine, tokenizer, generation, [](const GenerationUpdate&) {});
    const auto sink = [&](const RequestUpdate& update) { output.Add(update); };
    const bool has_started = engine.Submit(generation.request, sink).ok();
    while (engine.Step()) continue;
    return has_started;
  });
}

// Sequences of 512 tokens, whose pages of 16 alternate, as those of a batch that grew together do.
StateManifest Interleaved(int num_sequences, const KvGeometry& geometry) {
  constexpr int kNumPages = 32;
  StateManifest manifest{.geometry = geometry, .num_pages = kNumPages * num_sequences};
  for (int i = 0; i < num_sequences; ++i) {
    StateSequence& sequence = manifest.sequences.emplace_back();
    for (int page = 0; page < kNumPages; ++page) sequence.pages.push_back(page * num_sequences + i);
    sequence.tokens = SomeTokens(kNumPages * geometry.page_size);
  }
  return manifest;
}

Cost Import(int num_sequences) {
  Exported state{Interleaved(num_sequences, SlotModel().info().Geometry(16, DType::kF32))};
  const std::string page(16 * state.manifest.geometry.SlotBytes(DType::kF32), 0);
  for (int layer = 0; layer < kSlotLayers; ++layer) {
    for (int i = 0; i < state.manifest.num_pages; ++i)
      state.blocks.push_back({layer, {16 * i, 16 * (i + 1)}, page});
  }
  SessionRig rig({.num_pages = state.manifest.num_pages, .page_size = 16});
  return Measure([&] { return rig.Import(state, {.trusts_geometry = true}).ok(); });
}

Cost ReadStateFile(int size_mib) {
  const StateManifest manifest = Interleaved(size_mib / 8, {4, 8, 128, 16, DType::kF16});
  const auto each_chunk = [&](const std::function<void(int, SlotRange)>& visit) {
    for (int layer = 0; layer < manifest.geometry.num_layers; ++layer) {
      for (int first = 0; first < 16 * manifest.num_pages; first += 256)
        visit(layer, {first, first + 256});
    }
  };
  const TempDir folder;
  StateFileWriter writer = StateFileWriter::Create(folder / "kv", manifest).value();
  std::string block(1 << 20, 1);
  each_chunk([&](int layer, SlotRange slots) {
    KVRELAY_CHECK(writer.Write(layer, slots.begin, slots.size(), block).ok());
  });
  KVRELAY_CHECK(writer.Commit().ok());
  return Measure([&] {
    const StateFile file = StateFile::Open(folder / "kv").value();
    each_chunk(
        [&](int layer, SlotRange slots) { KVRELAY_CHECK(file.Read(layer, slots, block).ok()); });
    return true;
  });
}

void ReportAll(const std::filesystem::path& folder) {
  const auto encoder = PromptEncoder::Load(folder).value();
  const Tokenizer& tokenizer = encoder->tokenizer();
  const auto sentencepiece = Tokenizer::Load(DataPath("tokenizers/sentencepiece")).value();
  Report("encoding prose, KiB", 128, Encode(tokenizer, Prose()));
  Report("encoding one letter repeated, KiB", 128, Encode(tokenizer, "o"));
  Report("encoding spaces, KiB", 128, Encode(tokenizer, " "));
  Report("encoding digits, KiB", 128, Encode(tokenizer, "1"));
  Report("encoding prose as one word (SentencePiece), KiB", 128, Encode(*sentencepiece, Prose()));
  Report("decoding, ids", 100'000, [&](int count) {
    const std::vector<Token> tokens = SomeTokens(count);
    return Measure([&] { return !tokenizer.Decode(tokens, true).empty(); });
  });
  ReportJson(*encoder);
  Report("rendering, messages of 400 bytes", 200, [](int count) { return Render(count, 1); });
  Report("rendering, tools", 128, [](int count) { return Render(1, count); });
  Report("`n`", 12, [&](int n) { return Generate(tokenizer, n, 4, 20); });
  Report("stop strings of 100 bytes, `n` = 128", 25,
         [&](int count) { return Generate(tokenizer, 128, count, 100); });
  Report("bytes in each of 256 stop strings, `n` = 128", 100,
         [&](int size) { return Generate(tokenizer, 128, 256, size); });
  Report("import, sequences of 512 tokens, a page to a chunk", 100, Import);
  Report("reading a state dict's file, MiB", 128, ReadStateFile);
}

}  // namespace
}  // namespace kvrelay::test

int main(int argc, char** argv) {
  kvrelay::test::ReportAll(argc > 1 ? argv[1] : kvrelay::test::SourcePath("models/tiny"));
}
