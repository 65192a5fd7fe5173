{{/* Leaves room for the longest suffix within a name's 63 characters. */}}
{{- define "baton.name" -}}
{{- ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{/* The component whose pods answer clients. */}}
{{- define "baton.front" -}}
{{- ternary "paired" "scheduler" (eq .Values.layout "paired") -}}
{{- end }}

{{- define "baton.scheme" -}}
{{- ternary "http" "https" (empty .Values.tlsSecret) -}}
{{- end }}

{{- define "baton.clusterSecret" -}}
{{- .Values.clusterSecret | default (printf "%s-cluster" (include "baton.name" .)) -}}
{{- end }}

{{- define "baton.releaseSelector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* This and the next take `root` and `component`. */}}
{{- define "baton.selector" -}}
{{ include "baton.releaseSelector" .root }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
helm.sh/chart: {{ .root.Chart.Name }}-{{ .root.Chart.Version }}
{{- end }}
