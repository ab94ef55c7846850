// Writes what libllama makes of a GGUF file's vocabulary, and of some texts.
//
//     dump_tokens MODEL.gguf TEXTS OUTPUT
//
// TEXTS holds each text after its size in bytes and a space. OUTPUT gets a line of ids for each
// text, and then a line for each token: whether it ends a generation, whether it is hidden from an
// answer, and its bytes in hexadecimal.

#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <string>
#include <vector>

namespace {

void require(bool holds, const char* message) {
  if (!holds) {
    std::fprintf(stderr, "dump_tokens: %s\n", message);
    std::exit(1);
  }
}

void write_ids(std::ostream& output, const llama_vocab* vocab, const std::string& text) {
  std::vector<llama_token> ids(4 * text.size() + 8);
  const int count = llama_tokenize(vocab, text.data(), text.size(), ids.data(), ids.size(),
                                   /*add_special=*/true, /*parse_special=*/true);
  require(count >= 0, "a text has too many tokens");
  for (int i = 0; i < count; ++i) output << ids[i] << ' ';
  output << '\n';
}

void write_token(std::ostream& output, const llama_vocab* vocab, llama_token id) {
  char piece[4096];
  const int size = llama_token_to_piece(vocab, id, piece, sizeof piece, 0, /*special=*/true);
  require(size >= 0, "a token is too long");
  const int hidden = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN;
  output << llama_vocab_is_eog(vocab, id) << ' ' << !!(llama_vocab_get_attr(vocab, id) & hidden)
         << ' ' << std::hex << std::setfill('0');
  for (int i = 0; i < size; ++i) output << std::setw(2) << (piece[i] & 0xFF);
  output << std::dec << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 4, "usage: dump_tokens MODEL.gguf TEXTS OUTPUT");
  llama_model_params params = llama_model_default_params();
  params.vocab_only = true;
  llama_model* model = llama_model_load_from_file(argv[1], params);
  require(model != nullptr, "the model did not load");
  const llama_vocab* vocab = llama_model_get_vocab(model);

  std::ifstream texts(argv[2], std::ios::binary);
  std::ofstream output(argv[3]);
  for (std::size_t size; texts >> size;) {
    std::string text(size, '\0');
    texts.ignore().read(text.data(), size);
    write_ids(output, vocab, text);
  }
  for (llama_token id = 0; id < llama_vocab_n_tokens(vocab); ++id) write_token(output, vocab, id);
  require(output.flush().good(), "the output was not written");
  llama_model_free(model);
}
