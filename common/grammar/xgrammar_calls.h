// The calls to xgrammar that a worker and kvrelay-grammar must make alike.
#pragma once

#include <xgrammar/xgrammar.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace kvrelay {

// xgrammar is told of no end tokens, because our matcher handles them.
inline xgrammar::TokenizerInfo TokenizerInfoOf(const std::vector<std::string>& spellings) {
  return {spellings, xgrammar::VocabType::RAW, std::nullopt, std::vector<int32_t>()};
}

inline void FillMaskOf(xgrammar::GrammarMatcher& matcher, std::span<uint32_t> mask) {
  int64_t size = std::ssize(mask);
  DLTensor tensor{.data = mask.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &size};
  matcher.FillNextTokenBitmask(&tensor);
}

}  // namespace kvrelay
