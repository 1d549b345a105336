#pragma once

#include <xgrammar/compiler.h>

#include <memory>

#include "common/base/grammar.h"
#include "common/grammar/vocabulary.h"

namespace kvrelay {

// Adds to xgrammar's matching the end tokens, valid UTF-8, and guesses at forced text. Special
// tokens are never allowed unless `allow_special`.
std::shared_ptr<const Grammar> WrapGrammar(xgrammar::CompiledGrammar compiled,
                                           std::shared_ptr<const GrammarVocabulary> vocabulary,
                                           bool allow_special);

}  // namespace kvrelay
