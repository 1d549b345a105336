// The input is a GGUF file. If it ends before its tensors do, it is continued with its own bytes,
// so that seeds need to be little more than a header.
#include "common/base/json.h"
#include "common/model/gguf/gguf_checkpoint.h"
#include "common/model/weight_loader.h"
#include "common/text/tokenizer.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/read_weights.h"

namespace kvrelay::test {

void Fuzz(std::string_view input) {
  constexpr size_t kFileBytes = 256 << 10;
  if (!gguf::ParseHeader(input).ok()) return;
  std::string file(input);
  while (file.size() < kFileBytes) file += input;
  absl::StatusOr<gguf::Header> header = gguf::ParseFile(file);
  if (!header.ok()) return;
  header = gguf::JoinSplits({*std::move(header)});
  if (!header.ok()) return;
  const auto model = std::make_shared<gguf::MappedModel>();
  model->header = *std::move(header);
  const ModelFiles files = gguf::FilesOf("fuzz.gguf", model->header);
  if (const auto tokenizer = Tokenizer::Load(files); tokenizer.ok()) {
    (*tokenizer)->Encode("t1 é\n", /*add_special_tokens=*/true).IgnoreError();
  }
  absl::StatusOr<DecoderConfig> config = ReadDecoderConfig(files);
  if (!config.ok()) return;
  const auto weights = gguf::OpenWeights(model, *config);
  if (!weights.ok()) return;
  ReadEveryTensor(**weights);
  MeasureWeights(*config, **weights, WeightFormat::kAsStored).IgnoreError();
}

}  // namespace kvrelay::test
