{{- /* A code that the program does not know would keep every pod from starting. */ -}}
{{- range .Values.condition.enforceCodes }}
{{- if not $.Values.condition.enabled }}
{{- fail "condition.enforceCodes needs condition.enabled" }}
{{- end }}
{{- if and (ne . "all") (not (contains (printf "\n### %s\n" .) ($.Files.Get "files/findings.md"))) }}
{{- fail (printf "condition.enforceCodes: no finding is named %s" .) }}
{{- end }}
{{- end }}
