/*
 * Most of an idle agent's memory is code, which the kernel maps 64 KiB or more at a time. So what
 * an agent never runs is kept apart from what it does. A function goes by the first line that it matches.
 */
SECTIONS {
  .text.apart : {
    /* Every command runs these, whatever types they are named for. */
    *(.text*drop_in_place* .text*clap_builder*)
    /* A control-plane host's agent. */
    *(.text*13control_plane* .text*prometheus* .text*procfs* .text*rust_decimal* .text*kube_quantity*)
    *(.text*k8s_openapi*3api* .text*ContentDeserializer*)
    /* The other commands. */
    *(.text*_3ops* .text*bootkube3ops* .text*6assets6render* .text*6charts* .text*6config8settings* .text*9additions*)
    *(.text*_4plan* .text*bootkube4plan* .text*_7rollout* .text*bootkube7rollout* .text*_6remote* .text*bootkube6remote*)
    *(.text*_6assets* .text*bootkube6assets* .text*3cli5apply* .text*3cli4diff* .text*3cli7upgrade* .text*3cli6rotate* .text*3cli6reboot* .text*3cli6render*)
    *(.text*oci_client* .text*oci_spec* .text*jsonwebtoken* .text*schemars* .text*similar* .text*4host4site* .text*9preflight*)
    *(.text*_3age* .text*age_core* .text*i18n_embed* .text*fluent_* .text*tar7builder* .text*tar7archive* .text*miniz_oxide*)
    *(.text*handlebars* .text*pest* .text*regex* .text*aho_corasick* .text*jsonpath* .text*annotate_snippets* .text*toml_* .text*clap_complete* .text*clap_mangen* .text*roff*)
    *(.text*object_store* .text*quick_xml* .text*reqwest* .text*crc_fast* .text*hickory* .text*moka* .text*zopfli*)
    *(.text*backtrace_rs* .text*addr2line* .text*gimli* .text*4sort6stable*)
  }
} INSERT BEFORE .text;
