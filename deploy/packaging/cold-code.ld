/* Gathers the code that the daemon does not run, so that it stays out of its resident memory.
   The kernel maps a program in runs of 64 KiB or more, and one function in use brings in the whole
   run. The patterns match mangled names, the first match wins, and one without a match does no harm. */
SECTIONS {
  /* The compiler merges functions that are alike, so these may serve hot code under a cold name. */
  .text.shared : { *(.text.*drop_in_place* .text.*raw_vec* .text.*augment_args* .text.*4fips*) }
  .text.cold : {
    /* Backtraces */
    *(.text.*gimli* .text.*addr2line* .text.*rustc_demangle* .text.*miniz_oxide*)
    /* Other commands */
    *(.text.*commands7cluster* .text.*commands..cluster* .text.*present7cluster*)
    *(.text.*Deserialize*report* .text.*Deserialize*fabric* .text.*hyper6client* .text.*walkdir*)
    *(.text.*commands7explain* .text.*commands..explain* .text.*aho_corasick*)
    *(.text.*commands6bundle* .text.*3tar* .text.*flate2* .text.*crc32fast* .text.*adler*)
    *(.text.*commands5class* .text.*class_text* .text.*commands7history* .text.*history_text*)
    *(.text.*commands9preflight* .text.*commands..preflight* .text.*present9preflight* .text.*4pmix*)
    *(.text.*7traffic* .text.*..traffic* .text.*5judge3job* .text.*7observe3job* .text.*5prove3job*)
    *(.text.*commands6manual* .text.*clap_complete* .text.*clap_mangen* .text.*help_template*)
    *(.text.*report_text* .text.*textwrap* .text.*tabwriter* .text.*jiff* .text.*event5clock*)
    /* Reading JSON, and sorting long lists */
    *(.text.*serde_json..de* .text.*serde_json2de* .text.*4sort6stable* .text.*4sort8unstable*)
    *(.text.*4sort6shared5pivot* .text.*small_sort* .text.*sort4_stable* .text.*sort8_stable*)
    /* TLS and passwords, which are off by default */
    *(.text.*rustls* .text.*webpki* .text.*4ring* .text.*ring_core* .text.*bcrypt* .text.*yaml*)
  }
} INSERT AFTER .text;
