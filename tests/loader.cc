// Runs signatures through LoadSavedModel, the loader that TF Serving uses.
// Arguments: an export, then NameAttrList files of a signature's inputs, which get its outputs.

#include <fstream>

#include "tensorflow/cc/saved_model/loader.h"
#include "tensorflow/core/framework/attr_value.pb.h"

using namespace tensorflow;

int main(int count, char** arguments) {
  SavedModelBundle bundle;
  TF_CHECK_OK(LoadSavedModel(SessionOptions(), RunOptions(), arguments[1], {"serve"}, &bundle));
  for (int at = 2; at < count; at++) {
    NameAttrList request, reply;
    std::ifstream file(arguments[at], std::ios::binary);
    if (!request.ParseFromIstream(&file)) return 1;
    const SignatureDef& signature = bundle.GetSignatures().at(request.name());
    std::vector<std::pair<std::string, Tensor>> feeds;
    for (const auto& [name, input] : signature.inputs()) {
      feeds.emplace_back(input.name(), Tensor());
      if (!feeds.back().second.FromProto(request.attr().at(name).tensor())) return 1;
    }
    for (const auto& [name, output] : signature.outputs()) {
      std::vector<Tensor> results;
      TF_CHECK_OK(bundle.session->Run(feeds, {output.name()}, {}, &results));
      results[0].AsProtoField((*reply.mutable_attr())[name].mutable_tensor());
    }
    std::ofstream(arguments[at], std::ios::binary) << reply.SerializeAsString();
  }
}
