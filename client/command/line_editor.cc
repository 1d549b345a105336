#include "client/command/line_editor.h"

#include <histedit.h>
#include <unistd.h>

#include <clocale>
#include <csignal>
#include <cstdio>
#include <string_view>
#include <tuple>

#include "client/command/interrupts.h"

namespace kvrelay::command {
namespace {

constexpr int kHistoryLines = 1000;

// Between the first two of these, a terminal puts the other two around whatever is pasted.
constexpr std::string_view kMarkPastes = "\033[?2004h";
constexpr const char* kUnmarkPastes = "\033[?2004l";
constexpr const char* kPasteStart = "\033[200~";
constexpr std::wstring_view kPasteEnd = L"\033[201~";

// Inserts pasted text as it is, so that no line break in it counts as Enter.
unsigned char InsertPaste(EditLine* editor, wint_t /*key*/) {
  std::wstring text;
  for (wchar_t next = 0, previous = 0; !text.ends_with(kPasteEnd); previous = next) {
    if (el_wgetc(editor, &next) != 1) return CC_ERROR;
    // libedit has the terminal swap CR and LF, so this pair was pasted as CR LF.
    if (next != L'\r' || previous != L'\n') text += next == L'\r' ? L'\n' : next;
  }
  text.resize(text.size() - kPasteEnd.size());
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

// It is also the handler of SIGCONT, since a shell turns the marks off when it takes the terminal.
void MarkPastes(int /*signal*/ = 0) {
  std::ignore = write(STDERR_FILENO, kMarkPastes.data(), kMarkPastes.size());
}

char* PromptOf(EditLine* editor) {
  void* prompt = nullptr;
  el_get(editor, EL_CLIENTDATA, &prompt);
  return static_cast<char*>(prompt);
}

}  // namespace

struct LineEditor::State {
  std::unique_ptr<History, decltype(&history_end)> lines{history_init(), history_end};
  // Standard output is for the answers.
  std::unique_ptr<EditLine, decltype(&el_end)> editor{el_init("kvrelay", stdin, stderr, stderr),
                                                      el_end};
};

// Text is UTF-8 everywhere else, and libedit drops what its locale cannot decode.
LineEditor::LineEditor() {
  std::setlocale(LC_CTYPE, "C.UTF-8");
  state_ = std::make_unique<State>();
  HistEvent event;
  history(state_->lines.get(), &event, H_SETSIZE, kHistoryLines);
  EditLine* const editor = state_->editor.get();
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_PROMPT, PromptOf);
  el_set(editor, EL_HIST, history, state_->lines.get());
  el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert pasted text", InsertPaste);
  el_set(editor, EL_BIND, kPasteStart, "insert-paste", nullptr);
  std::signal(SIGCONT, MarkPastes);
}

// The marks stay on between reads, for a block that is pasted while an answer is printed.
LineEditor::~LineEditor() {
  std::signal(SIGCONT, SIG_DFL);
  std::fputs(kUnmarkPastes, stderr);
}

std::optional<std::string> LineEditor::Read(std::string prompt) {
  const Interrupts interrupts;
  el_set(state_->editor.get(), EL_CLIENTDATA, prompt.data());
  MarkPastes();
  int count = 0;
  const char* const typed = el_gets(state_->editor.get(), &count);
  if (typed == nullptr) {
    std::fputc('\n', stderr);
    return Interrupts::HasCaught() ? std::optional<std::string>("") : std::nullopt;
  }
  std::string line = typed;
  if (line.ends_with('\n')) line.pop_back();
  if (HistEvent event; !line.empty()) history(state_->lines.get(), &event, H_ENTER, line.c_str());
  return line;
}

}  // namespace kvrelay::command
