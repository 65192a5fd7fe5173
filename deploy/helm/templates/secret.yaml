{{- /* Under `paired`, each pod's `baton up` makes a secret that never leaves the pod. */}}
{{- if and (eq .Values.layout "separate") (not .Values.clusterSecret) }}
{{- $name := include "baton.clusterSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" (dict "root" . "component" "fleet") | nindent 4 }}
data:
  # An upgrade keeps it, as old pods and new ones must know each other.
  secret: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "secret" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
